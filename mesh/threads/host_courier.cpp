#include <cstring>

#include "weft/mesh/sum.h"
#include "weft/mesh/threads/courier.h"

namespace weft {
namespace {

class HostCourier final : public Courier {
  /// Small enough to stay in a core's cache while it is copied to one rank after another.
  int64_t piece_size() const override { return 64 << 10; }

  void copy(const void* input, void* output, size_t bytes) override { std::memcpy(output, input, bytes); }

  void sum(std::span<const void* const> inputs, void* output, int64_t count, DType dtype) override {
    sum_in_order(inputs, output, count, dtype);
  }
};

}  // namespace

std::unique_ptr<Courier> make_host_courier() { return std::make_unique<HostCourier>(); }

}  // namespace weft
