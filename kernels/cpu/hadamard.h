#pragma once

#include <cstdint>

namespace weft::detail::cpu {

inline constexpr int64_t kHadamardSize = 16;

/// Multiplies each kHadamardSize of the values by Sylvester's matrix of 1 and -1, in place. `count` is a multiple of
/// that size. To do it twice is to multiply by the size.
void hadamard(float* values, int64_t count);

}  // namespace weft::detail::cpu
