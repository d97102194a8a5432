#include "weft/kernels/cpu/hadamard.h"

#include <utility>

#include "weft/kernels/cpu/simd.h"

namespace weft::detail::cpu {
namespace {

template <int kLanes>
struct [[gnu::packed, gnu::may_alias]] Lanes {
  using Vector [[gnu::vector_size(kLanes * sizeof(float))]] = float;
  Vector values;
};

/// Replaces each pair of lanes that are `kDistance` apart with their sum and difference, and goes on to wider pairs.
template <int kDistance, class Vector, int... kLane>
void butterflies(Vector& values, std::integer_sequence<int, kLane...> lanes) {
  values = Vector{values[kLane ^ kDistance]...} + values * Vector{((kLane & kDistance) != 0 ? -1.0F : 1.0F)...};
  if constexpr (2 * kDistance < lanes.size()) butterflies<2 * kDistance>(values, lanes);
}

/// A vector holds one block or half of one.
template <int kLanes>
void transform_blocks(float* values, int64_t count) {
  constexpr std::make_integer_sequence<int, kLanes> kEachLane;
  for (int64_t first = 0; first < count; first += kHadamardSize) {
    auto* const block = reinterpret_cast<Lanes<kLanes>*>(values + first);
    auto low = block[0].values;
    butterflies<1>(low, kEachLane);
    if constexpr (kLanes < kHadamardSize) {
      auto high = block[1].values;
      butterflies<1>(high, kEachLane);
      block[1].values = low - high;
      low += high;
    }
    block[0].values = low;
  }
}

}  // namespace

void hadamard(float* values, int64_t count) {
#ifdef __x86_64__
  if (isa() != Isa::baseline) return on_avx512([=] { transform_blocks<16>(values, count); });
#endif
  on_baseline([=] { transform_blocks<8>(values, count); });
}

}  // namespace weft::detail::cpu
