#include "weft/runtime/cuda/handles.h"

#include "weft/runtime/error.h"

namespace weft::detail {

void check_cuda(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next kernel launch would report it again.
  fail("CUDA failed while {}: {}.", doing, cudaGetErrorString(status));
}

Stream::Stream(Priority priority) {
  // Lower numbers run first, and CUDA clamps them to the GPU's range.
  const int level = priority == Priority::high ? -100 : 0;
  cudaStream_t stream = nullptr;
  check_cuda(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, level), "creating a stream");
  handle_.reset(stream);
}

Event::Event() {
  cudaEvent_t event = nullptr;
  check_cuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
  handle_.reset(event);
}

void Event::record(cudaStream_t stream) { check_cuda(cudaEventRecord(handle_.get(), stream), "recording an event"); }

void Event::block(cudaStream_t stream) const {
  check_cuda(cudaStreamWaitEvent(stream, handle_.get(), 0), "ordering two streams");
}

bool Event::reached() const {
  const cudaError_t status = cudaEventQuery(handle_.get());
  if (status == cudaErrorNotReady) {
    cudaGetLastError();  // Libraries would take it for an error of theirs.
    return false;
  }
  check_cuda(status, "running the queued work");
  return true;
}

void copy_async(void* destination, const void* source, size_t bytes, cudaStream_t stream) {
  if (bytes == 0 || destination == source) return;
  check_cuda(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDefault, stream), "queueing a copy");
}

}  // namespace weft::detail
