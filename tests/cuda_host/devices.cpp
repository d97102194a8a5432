// GPUs and their memory, which is the host's, in blocks of the exact size so that AddressSanitizer sees overruns.

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <string>

#include "tests/cuda_host/kernels/faults.h"
#include "tests/cuda_host/machine.h"

namespace weft::cuda_host {
namespace {

constexpr size_t kBytesPerGpu = size_t{8} << 30;
constexpr int kNanInEveryType = 0xff;

thread_local int gpu_of_thread = 0;

size_t free_bytes() {
  size_t bytes = kBytesPerGpu - machine().gpus[current_gpu()].foreign_bytes;
  for (const auto& [base, block] : machine().blocks) {
    if (block.kind == Block::Kind::device && block.gpu == current_gpu()) bytes -= block.bytes;
  }
  return bytes;
}

/// With a stream, the memory belongs to the caller only from that place in it, and is spoiled there.
cudaError_t allocate_block(void** address, size_t bytes, Block::Kind kind, cudaStream_t stream = nullptr) {
  const auto lock = lock_machine();
  if (spoils_capture()) return cudaErrorStreamCaptureUnsupported;
  const bool large = bytes > kBytesPerGpu / 1024;
  if ((large && bytes > free_bytes()) || posix_memalign(address, 256, bytes) != 0) return cudaErrorMemoryAllocation;
  machine().blocks[static_cast<std::byte*>(*address)] = {bytes, kind, current_gpu()};
  const Step spoil = at_once([data = *address, bytes] { std::memset(data, kNanInEveryType, bytes); });
  if (stream) {
    size_t& pooled = machine().gpus[current_gpu()].pooled_bytes;
    pooled -= std::min(pooled, bytes);
    return submit(stream, spoil);
  }
  spoil();
  return cudaSuccess;
}

cudaError_t free_block(void* address, cudaStream_t stream = nullptr) {
  const auto lock = lock_machine();
  if (spoils_capture()) return cudaErrorStreamCaptureUnsupported;
  const auto block = machine().blocks.extract(static_cast<std::byte*>(address));
  insist(!block.empty(), "freeing what was not allocated.");
  Gpu& gpu = machine().gpus[block.mapped().gpu];
  if (stream && gpu.pool_keeps_memory) gpu.pooled_bytes += block.mapped().bytes;
  if (stream) return submit(stream, at_once([address] { std::free(address); }));
  std::free(address);
  return cudaSuccess;
}

}  // namespace

int current_gpu() { return gpu_of_thread; }

}  // namespace weft::cuda_host

using namespace weft::cuda_host;

cudaError_t cudaGetDeviceCount(int* count) {
  const char* text = std::getenv("WEFT_HOST_GPUS");
  *count = text ? std::stoi(text) : 1;
  return *count > 0 ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaSetDevice(int device) {
  int count = 0;
  if (cudaGetDeviceCount(&count) != cudaSuccess || device < 0 || device >= count) return cudaErrorInvalidDevice;
  gpu_of_thread = device;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_gpu();
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* prop, int device) {
  *prop = {};
  std::memcpy(prop->uuid.bytes, &device, sizeof device);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attr, int /*device*/) {
  switch (attr) {
    case cudaDevAttrMultiProcessorCount: *value = 2; return cudaSuccess;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = 101376; return cudaSuccess;
    case cudaDevAttrComputeCapabilityMajor: *value = weft::cuda_host::has_fault("ampere") ? 8 : 9; return cudaSuccess;
    default: return cudaErrorInvalidValue;
  }
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorString(cudaError_t error) {
  thread_local std::string text;
  text = "error " + std::to_string(error) + " of cudaError_t";
  return text.c_str();
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  const auto lock = lock_machine();
  *free = free_bytes() - std::min(free_bytes(), machine().gpus[current_gpu()].pooled_bytes);
  *total = kBytesPerGpu;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetMemPool(cudaMemPool_t* memPool, int device) {
  const auto lock = lock_machine();
  *memPool = reinterpret_cast<cudaMemPool_t>(&machine().gpus[device]);
  return cudaSuccess;
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t memPool, cudaMemPoolAttr attr, void* value) {
  const auto lock = lock_machine();
  if (attr != cudaMemPoolAttrReleaseThreshold) return cudaErrorInvalidValue;
  reinterpret_cast<Gpu*>(memPool)->pool_keeps_memory = *static_cast<uint64_t*>(value) > 0;
  return cudaSuccess;
}

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t memPool, size_t minBytesToKeep) {
  const auto lock = lock_machine();
  size_t& pooled = reinterpret_cast<Gpu*>(memPool)->pooled_bytes;
  pooled = std::min(pooled, minBytesToKeep);
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** devPtr, size_t size) { return allocate_block(devPtr, size, Block::Kind::device); }
cudaError_t cudaFree(void* devPtr) { return free_block(devPtr); }

cudaError_t cudaHostAlloc(void** pHost, size_t size, unsigned /*flags*/) {
  return allocate_block(pHost, size, Block::Kind::pinned);
}
cudaError_t cudaFreeHost(void* ptr) { return free_block(ptr); }

cudaError_t cudaMallocAsync(void** devPtr, size_t size, cudaStream_t hStream) {
  return allocate_block(devPtr, size, Block::Kind::device, hStream);
}
cudaError_t cudaFreeAsync(void* devPtr, cudaStream_t hStream) { return free_block(devPtr, hStream); }

cudaError_t cudaMemsetAsync(void* devPtr, int value, size_t count, cudaStream_t stream) {
  const auto lock = lock_machine();
  if (!machine().block_of(devPtr, count)) return cudaErrorInvalidValue;
  return submit(stream, at_once([=] { std::memset(devPtr, value, count); }));
}

cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t count, cudaMemcpyKind kind, cudaStream_t stream) {
  const auto lock = lock_machine();
  insist(kind == cudaMemcpyDefault, "only copies of the default kind are modelled.");
  const bool pageable = !machine().block_of(dst, count) || !machine().block_of(src, count);
  if (pageable && spoils_capture()) return cudaErrorStreamCaptureUnsupported;
  const cudaError_t status = submit(stream, at_once([=] { std::memcpy(dst, src, count); }));
  // A copy to or from pageable memory may hold the host until its turn in the stream.
  if (pageable) machine().wait_until([frontier = stream->frontier] { return reached(frontier); });
  return status;
}
