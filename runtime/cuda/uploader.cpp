#include "weft/runtime/cuda/uploader.h"

#include <algorithm>

#include "weft/runtime/cuda/cuda_device.h"

namespace weft::detail {

Uploader::Uploader(CudaDevice& device) : device_(device) {
  void* memory = nullptr;
  check_cuda(cudaHostAlloc(&memory, kSlots * kSlotBytes, cudaHostAllocDefault), "pinning host memory");
  pinned_.reset(static_cast<std::byte*>(memory));
  check_cuda(cudaMalloc(&memory, kSlots * kSlotBytes), "allocating memory for uploads");
  landing_.reset(static_cast<std::byte*>(memory));
}

void Uploader::upload(std::byte* destination, const std::byte* source, size_t bytes) {
  for (size_t done = 0; done < bytes; done += kSlotBytes) {
    const size_t slot = next_slot_++ % kSlots, count = std::min(kSlotBytes, bytes - done);
    std::byte* pinned = pinned_.get() + slot * kSlotBytes;
    std::byte* landing = landing_.get() + slot * kSlotBytes;
    device_.wait_for(emptied_[slot]);
    std::copy_n(source + done, count, pinned);
    copy_async(landing, pinned, count, stream_);
    landed_.order(stream_, device_.stream());
    copy_async(destination + done, landing, count, device_.stream());
    emptied_[slot].record(device_.stream());
  }
}

}  // namespace weft::detail
