#include <limits>

#include "weft/mesh/cuda/backends.h"
#include "weft/mesh/cuda/sum.h"
#include "weft/mesh/launch.h"
#include "weft/runtime/cuda/cuda_device.h"

namespace weft {
namespace {

static_assert(kMaxThreadRanks <= cuda::kMaxSummands);

/// The first rank to wait queues the whole collective on its own communication stream, between two events of each
/// party. So a party's wait also covers the reading of its inputs.
class StreamCourier final : public Courier {
 public:
  explicit StreamCourier(const CudaDevice& device)
      : compute_(device.stream()), communication_(device.communication_stream()) {}

  int64_t piece_size() const override { return std::numeric_limits<int64_t>::max(); }

  void offer() override { offered_.record(compute_); }
  void collect(Courier& party) override { static_cast<StreamCourier&>(party).offered_.block(communication_); }

  void copy(const void* input, void* output, size_t bytes) override {
    copy_async(output, input, bytes, communication_);
  }
  void sum(std::span<const void* const> inputs, void* output, int64_t count, DType dtype) override {
    cuda::sum_in_order(communication_, inputs, output, count, dtype);
  }

  void deliver(Courier& party) override { static_cast<StreamCourier&>(party).delivered_.record(communication_); }
  void accept() override { delivered_.block(compute_); }

  void drain() noexcept override { cudaDeviceSynchronize(); }

 private:
  cudaStream_t compute_;
  cudaStream_t communication_;
  Event offered_;
  Event delivered_;
};

}  // namespace

CourierFactory fake_device_couriers(Device& device) {
  CudaDevice& gpu = CudaDevice::from(device);
  gpu.graphs().disable();
  return [&gpu] { return std::make_unique<StreamCourier>(gpu); };
}

}  // namespace weft
