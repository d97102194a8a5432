#include "weft/kernels/cuda/queue.h"

#include "weft/runtime/cuda/cuda_device.h"
#include "weft/runtime/error.h"

namespace weft::detail::cuda {

Workspace::Workspace(Device& device) : device_(device.shared_from_this(), &CudaDevice::from(device)) {}

Device& Workspace::device() const { return *device_; }

cudaStream_t Workspace::stream() const { return device_->stream(); }

bool Workspace::capturing() const { return device_->graphs().capturing(); }

std::byte* Workspace::block(size_t index, size_t bytes) {
  if (index >= blocks_.size()) blocks_.resize(index + 1);
  Block& block = blocks_[index];
  if (!block.memory || block.bytes < bytes) {
    check(!capturing(), "a kernel needs {} more bytes of scratch memory while it is being captured; run it once first.",
          bytes - block.bytes);
    block.memory.reset();
    block = {device_->allocate(bytes), bytes};
  }
  if (capturing()) captured_.insert(block.memory);
  return block.memory.get();
}

unsigned grid_size(int64_t blocks) {
  check(blocks <= INT32_MAX, "a kernel needs {} blocks, and a grid holds {}; use smaller tensors.", blocks, INT32_MAX);
  return static_cast<unsigned>(blocks);
}

void check_launch(cudaError_t status) { check_cuda(status, "launching a kernel"); }

int small_count(int64_t count, const char* what) {
  constexpr int kMost = 1 << 30;
  check(count <= kMost, "on CUDA a kernel takes at most {} {}, not {}; use smaller tensors.", kMost, what, count);
  return static_cast<int>(count);
}

int attribute_of_gpu(cudaDeviceAttr attribute) {
  int gpu = 0, value = 0;
  check_launch(cudaGetDevice(&gpu));
  check_launch(cudaDeviceGetAttribute(&value, attribute, gpu));
  return value;
}

}  // namespace weft::detail::cuda
