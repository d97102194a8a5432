#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "weft/runtime/dtype.h"

namespace weft {

namespace detail {
class Recorder;
class Stopwatch;
}  // namespace detail

struct Instruction;
struct View;

enum class DeviceKind { cpu, cuda };

/// Told as each instruction is queued, for profilers and timelines. A replayed CUDA graph queues none.
class InstructionObserver {
 public:
  virtual ~InstructionObserver() = default;
  virtual void begin(const Instruction& instruction) = 0;
  /// Follows every `begin`, also when the instruction throws.
  virtual void end(const Instruction& instruction) noexcept = 0;
};

/// One rank's memory and its compute stream. Work is queued in call order, from the rank's own thread.
/// Fake devices are separate Devices over the same hardware. Always owned by a shared_ptr.
class Device : public std::enable_shared_from_this<Device> {
 public:
  /// Of every allocation, and of every buffer in an arena.
  static constexpr size_t kAlignment = 256;
  /// What a request for `bytes` takes up.
  static constexpr size_t footprint(size_t bytes) { return bytes == 0 ? kAlignment : round_up(bytes, kAlignment); }

  Device();
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device();

  virtual DeviceKind kind() const = 0;

  /// Uninitialised memory, never null. It goes back to the device once the work queued before its release is done.
  std::shared_ptr<std::byte> allocate(size_t bytes);
  size_t allocated_bytes() const { return allocated_bytes_; }
  size_t peak_bytes() const { return peak_bytes_; }
  /// What could still be allocated. Ranks on the same hardware all draw on it.
  virtual size_t free_bytes() = 0;
  /// The same for all devices that draw on one memory, in any process on any host. By default the host's.
  virtual std::string memory_name() const;

  /// Queues a copy from the host. `source` may be reused as soon as this returns.
  virtual void upload(void* destination, const void* source, size_t bytes) = 0;
  /// Waits for the queued work, then copies to the host.
  virtual void download(void* destination, const void* source, size_t bytes) = 0;
  virtual void copy(void* destination, const void* source, size_t bytes) = 0;
  virtual void fill(void* destination, std::byte value, size_t bytes) = 0;
  virtual void synchronize() = 0;

  /// Queues an instruction, given one View for each of its uses, between the observers' `begin` and `end`.
  virtual void execute(const Instruction& instruction, std::span<const View> views);
  /// Adds an observer, for as long as the caller keeps it alive.
  void observe(std::weak_ptr<InstructionObserver> observer);
  /// By default it reads the host's clock.
  virtual std::unique_ptr<detail::Stopwatch> make_stopwatch();

  /// Takes a function that queues the same work on every call, and returns the fastest way to repeat it.
  virtual std::function<void()> make_replay(std::function<void()> queue_work) { return queue_work; }

  /// Where this rank's ops send their instructions.
  detail::Recorder& recorder() { return *recorder_; }

 protected:
  /// `bytes` is a positive multiple of kAlignment. Throws an Error that gives the size when memory has run out.
  virtual void* acquire(size_t bytes) = 0;
  virtual void release(void* data, size_t bytes) noexcept = 0;

 private:
  std::unique_ptr<detail::Recorder> recorder_;
  std::vector<std::weak_ptr<InstructionObserver>> observers_;
  size_t allocated_bytes_ = 0;
  size_t peak_bytes_ = 0;
};

/// Host memory. Work runs on the calling thread, so it is finished when the call that queues it returns.
std::shared_ptr<Device> make_cpu_device();

/// The number of GPUs that this build can use; 0 without CUDA or without a driver.
int gpu_count();

/// Streams and memory on GPU `index`, which becomes the calling thread's current one.
std::shared_ptr<Device> make_cuda_device(int index);

}  // namespace weft
