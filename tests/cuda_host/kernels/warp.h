#pragma once

#include <bit>
#include <cfloat>
#include <cmath>
#include <cstdint>

// The instructions that a warp runs together, as the PTX manual defines them.

namespace weft::cuda_host {

/// Tensor cores round their sums toward zero, so their error grows with the depth rather than with its root.
inline float add_truncating(double a, double b) {
  constexpr int kExtraBits = DBL_MANT_DIG - FLT_MANT_DIG;
  return std::bit_cast<double>(std::bit_cast<uint64_t>(a + b) >> kExtraBits << kExtraBits);
}

/// A sign, four bits of exponent with a bias of 7, and three of fraction. It has no infinity, and one NaN of each sign.
inline float from_e4m3(uint8_t code) {
  const int exponent = code >> 3 & 15, fraction = code & 7;
  const float magnitude =
      (code & 0x7f) == 0x7f ? NAN
                            : static_cast<float>(exponent == 0 ? 2 * fraction : (8 + fraction) << exponent) * 0x1p-10F;
  return code >= 0x80 ? -magnitude : magnitude;
}

int lane_id();
void sync_warp();
float shuffle(float value, int source_lane);
unsigned ballot(bool vote);
/// ldmatrix.m8n8.x4
void load_matrices(uint32_t* words, const void* row, bool transposed);
/// mma.m16n8k16.row.col, from bf16 into f32
void multiply_add(float* c, const uint32_t* a, uint32_t b0, uint32_t b1);
/// mma.m16n8k32.row.col, from E4M3 into f32
void multiply_add_fp8(float* c, const uint32_t* a, uint32_t b0, uint32_t b1);

}  // namespace weft::cuda_host
