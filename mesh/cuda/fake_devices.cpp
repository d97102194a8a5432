#include <limits>

#include "weft/mesh/cuda/backends.h"
#include "weft/mesh/cuda/sum.h"
#include "weft/runtime/cuda/cuda_device.h"

namespace weft::detail {
namespace {

static_assert(CopyEngine::kMaxSummands <= cuda::kMaxSummands);

/// The first rank to wait queues the whole collective on its own communication stream, between two events of each
/// participant. So a participant's wait also covers the reading of its inputs.
class StreamCopyEngine final : public CopyEngine {
 public:
  StreamCopyEngine(cudaStream_t compute, cudaStream_t communication)
      : compute_(compute), communication_(communication) {}

  int64_t piece_size() const override { return std::numeric_limits<int64_t>::max(); }

  void mark_ready() override { ready_.record(compute_); }
  void wait_until_ready(CopyEngine& participant) override {
    static_cast<StreamCopyEngine&>(participant).ready_.block(communication_);
  }

  void copy(const void* input, void* output, size_t bytes) override {
    copy_async(output, input, bytes, communication_);
  }
  void sum(std::span<const void* const> inputs, void* output, int64_t count, DType dtype) override {
    cuda::sum_in_order(communication_, inputs, output, count, dtype);
  }

  void mark_done(CopyEngine& participant) override {
    static_cast<StreamCopyEngine&>(participant).done_.record(communication_);
  }
  void wait_until_done() override { done_.block(compute_); }

  void drain() noexcept override { cudaDeviceSynchronize(); }

 private:
  cudaStream_t compute_;
  cudaStream_t communication_;
  Event ready_;
  Event done_;
};

}  // namespace

CopyEngineFactory fake_device_copy_engines(Device& device) {
  CudaDevice& gpu = CudaDevice::from(device);
  gpu.graphs().disable();
  return [compute = gpu.stream(), communication = gpu.add_communication_stream()] {
    return std::make_unique<StreamCopyEngine>(compute, communication);
  };
}

}  // namespace weft::detail
