#pragma once

#include <chrono>
#include <vector>

#include "weft/runtime/cuda/graphs.h"
#include "weft/runtime/cuda/handles.h"
#include "weft/runtime/cuda/uploader.h"
#include "weft/runtime/device.h"

namespace weft::detail {

/// One rank's streams and memory on a GPU. Made by `make_cuda_device`, on the thread that will use it.
class CudaDevice final : public Device {
 public:
  /// Called over and over while the host waits, with the time so far. It ends the wait by throwing.
  using Watchdog = std::function<void(std::chrono::duration<double> waited)>;

  /// `index` must be the current GPU.
  explicit CudaDevice(int index);
  ~CudaDevice() override;

  /// `device`, whose kind must be CUDA.
  static CudaDevice& from(Device& device);

  int index() const { return index_; }
  cudaStream_t stream() const { return compute_; }
  /// A new stream of high priority for collectives. It lives as long as the device.
  cudaStream_t add_communication_stream();
  /// Holds back the work queued on the compute stream from now on until all communication so far has finished.
  void join_communication();
  /// Blocks until all communication has finished, with no deadline. NCCL's kernels must have been aborted.
  void drain_communication() noexcept;
  Graphs& graphs() { return graphs_; }

  /// Every wait of the host goes through these, under the watchdog, as the GPU may be stuck behind a lost peer.
  void wait_until(const std::function<bool()>& done) const;
  void wait_for(const Event& event) const;
  void set_watchdog(Watchdog watchdog) { watchdog_ = std::move(watchdog); }

  DeviceKind kind() const override { return DeviceKind::cuda; }
  size_t free_bytes() override;
  std::string memory_name() const override;
  void upload(void* destination, const void* source, size_t bytes) override;
  void download(void* destination, const void* source, size_t bytes) override;
  void copy(void* destination, const void* source, size_t bytes) override;
  void fill(void* destination, std::byte value, size_t bytes) override;
  void synchronize() override;
  std::function<void()> make_replay(std::function<void()> queue_work) override;
  std::unique_ptr<Stopwatch> make_stopwatch() override;

 private:
  void* acquire(size_t bytes) override;
  void release(void* data, size_t bytes) noexcept override;

  int index_;
  Stream compute_;
  std::vector<Stream> communication_;
  cudaMemPool_t pool_ = nullptr;
  Event communicated_;
  Event idle_;
  Uploader uploader_{*this};
  Graphs graphs_{*this};
  Watchdog watchdog_;
  std::shared_ptr<InstructionObserver> nvtx_ranges_;
};

}  // namespace weft::detail
