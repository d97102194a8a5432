#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

namespace weft {
class Device;
class Tensor;
}  // namespace weft

namespace weft::detail {

class Rematerializer;

/// One lifetime of a buffer's contents: device memory, or a claim on the arena of the program being recorded.
struct Allocation {
  size_t bytes = 0;
  std::shared_ptr<std::byte> memory;  ///< Null in an arena.
  uint64_t recording = 0;             ///< In an arena, the number of the recording that it belongs to.
  /// Set for a copy of other memory, to bring it up to date. A program that uses the copy calls this before each run.
  std::function<void()> refresh;

  bool in_arena() const { return memory == nullptr; }
};

/// The storage that tensors are views of. A buffer with no allocation is either evicted, and then has something to
/// refill it, or is a placeholder: for a tensor of another pipeline stage, or for a weight that is at hand in 8 bits.
struct Buffer {
  std::shared_ptr<Device> device;
  size_t bytes = 0;
  std::shared_ptr<Allocation> allocation;
  std::shared_ptr<Rematerializer> refill;  ///< Set while it is evicted.
  std::shared_ptr<Rematerializer> gather;  ///< Set if it is an op's gathered input. See Recorder::keep_gather.
  /// Goes up with each write from the host or from an op outside a recording, so that copies can tell they are stale.
  uint64_t writes = 0;
  std::shared_ptr<const Tensor> quantized;  ///< The 8-bit weight that it stands for. See dtensor/quantized.h.
};

}  // namespace weft::detail
