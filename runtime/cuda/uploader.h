#pragma once

#include <array>
#include <cstddef>

#include "weft/runtime/cuda/handles.h"

namespace weft::detail {

class CudaDevice;

/// Copies from the host without waiting for the compute stream. Data crosses the bus at once, from a pinned slot into
/// a slot on the GPU, beside whatever is running; only the short copy from there takes its turn on the compute stream.
class Uploader {
 public:
  explicit Uploader(CudaDevice& device);

  void upload(std::byte* destination, const std::byte* source, size_t bytes);

 private:
  static constexpr size_t kSlots = 8;
  static constexpr size_t kSlotBytes = size_t{512} << 10;

  CudaDevice& device_;
  Stream stream_;
  Owned<std::byte*, cudaFreeHost> pinned_;
  Owned<std::byte*, cudaFree> landing_;
  Event landed_;
  std::array<Event, kSlots> emptied_;
  size_t next_slot_ = 0;
};

}  // namespace weft::detail
