#include "weft/runtime/cuda/cuda_device.h"

#include <nvtx3/nvToolsExt.h>

#include <thread>

#include "weft/runtime/custom_kernel.h"
#include "weft/runtime/error.h"
#include "weft/runtime/program.h"

namespace weft::detail {
namespace {

class NvtxRanges final : public InstructionObserver {
  void begin(const Instruction& instruction) override { nvtxRangePushA(instruction.action.name.c_str()); }
  void end(const Instruction& /*instruction*/) noexcept override { nvtxRangePop(); }
};

}  // namespace

CudaDevice::CudaDevice(int index) : index_(index), nvtx_ranges_(std::make_shared<NvtxRanges>()) {
  observe(nvtx_ranges_);
  // By default the pool unmaps what was freed at every synchronisation, and eager code would then map it afresh.
  check_cuda(cudaDeviceGetMemPool(&pool_, index), "finding the memory pool");
  uint64_t keep_everything = UINT64_MAX;
  check_cuda(cudaMemPoolSetAttribute(pool_, cudaMemPoolAttrReleaseThreshold, &keep_everything),
             "setting up the memory pool");
}

CudaDevice::~CudaDevice() {
  drain_communication();
  cudaStreamSynchronize(compute_);
  cudaMemPoolTrimTo(pool_, 0);
}

CudaDevice& CudaDevice::from(Device& device) {
  check(device.kind() == DeviceKind::cuda, "the CUDA back end was given a CPU device.");
  return static_cast<CudaDevice&>(device);
}

cudaStream_t CudaDevice::add_communication_stream() { return communication_.emplace_back(Stream::Priority::high); }

void CudaDevice::join_communication() {
  for (const Stream& stream : communication_) communicated_.order(stream, compute_);
}

void CudaDevice::drain_communication() noexcept {
  for (const Stream& stream : communication_) cudaStreamSynchronize(stream);
}

void CudaDevice::wait_until(const std::function<bool()>& done) const {
  using namespace std::chrono_literals;
  const auto begin = std::chrono::steady_clock::now();
  while (!done()) {
    const auto waited = std::chrono::steady_clock::now() - begin;
    if (watchdog_) watchdog_(waited);
    // A sleep overshoots by tens of microseconds, which only a long wait can afford.
    waited < 2ms ? std::this_thread::yield() : std::this_thread::sleep_for(50us);
  }
}

void CudaDevice::wait_for(const Event& event) const {
  wait_until([&] { return event.reached(); });
}

size_t CudaDevice::free_bytes() {
  synchronize();
  check_cuda(cudaMemPoolTrimTo(pool_, 0), "handing freed memory back to the GPU");
  size_t free = 0, total = 0;
  check_cuda(cudaMemGetInfo(&free, &total), "asking for the free memory");
  return free;
}

std::string CudaDevice::memory_name() const {
  // The index depends on CUDA_VISIBLE_DEVICES, and the slices of a partitioned GPU share a bus.
  cudaDeviceProp properties{};
  check_cuda(cudaGetDeviceProperties(&properties, index_), "asking for the GPU's identity");
  return {properties.uuid.bytes, sizeof properties.uuid.bytes};
}

void CudaDevice::upload(void* destination, const void* source, size_t bytes) {
  uploader_.upload(static_cast<std::byte*>(destination), static_cast<const std::byte*>(source), bytes);
}

void CudaDevice::download(void* destination, const void* source, size_t bytes) {
  synchronize();  // A copy to pageable memory would wait too, but out of the watchdog's sight.
  copy(destination, source, bytes);
  check_cuda(cudaStreamSynchronize(compute_), "copying to the host");
}

void CudaDevice::copy(void* destination, const void* source, size_t bytes) {
  copy_async(destination, source, bytes, compute_);
}

void CudaDevice::fill(void* destination, std::byte value, size_t bytes) {
  if (bytes > 0) check_cuda(cudaMemsetAsync(destination, static_cast<int>(value), bytes, compute_), "queueing a fill");
}

void CudaDevice::synchronize() {
  idle_.record(compute_);
  wait_for(idle_);
  // This returns at once, and tells the pool that what was freed is no longer in use.
  check_cuda(cudaStreamSynchronize(compute_), "running the queued work");
}

std::function<void()> CudaDevice::make_replay(std::function<void()> queue_work) {
  return graphs_.make_replay(std::move(queue_work));
}

void* CudaDevice::acquire(size_t bytes) {
  check(!graphs_.capturing(), "an instruction allocated {} bytes in a replay that it did not need in the first.",
        bytes);
  void* data = nullptr;
  const cudaError_t status = cudaMallocAsync(&data, bytes, compute_);
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    fail("out of memory: GPU {} has {} MiB free, and this rank needs {} MiB on top of its {} MiB.", index_,
         free_bytes() >> 20, bytes >> 20, allocated_bytes() >> 20);
  }
  check_cuda(status, "allocating memory");
  return data;
}

void CudaDevice::release(void* data, size_t /*bytes*/) noexcept { cudaFreeAsync(data, compute_); }

}  // namespace weft::detail

namespace weft {

using namespace detail;

int gpu_count() {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  cudaGetLastError();
  return 0;
}

std::shared_ptr<Device> make_cuda_device(int index) {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    fail("no GPU: {}. Use --device cpu, or check the driver with nvidia-smi.", cudaGetErrorString(status));
  }
  check(index >= 0 && index < count, "there is no GPU {}: {} are visible. Check CUDA_VISIBLE_DEVICES.", index, count);
  check_cuda(cudaSetDevice(index), "choosing a GPU");
  return std::make_shared<CudaDevice>(index);
}

CUstream_st* compute_stream(Device& device) { return CudaDevice::from(device).stream(); }

}  // namespace weft
