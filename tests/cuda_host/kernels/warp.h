#pragma once

#include <bit>
#include <cfloat>
#include <cstdint>

// The instructions that a warp runs together, as the PTX manual defines them.

namespace weft::cuda_host {

/// Tensor cores round their sums toward zero, so their error grows with the depth rather than with its root.
inline float add_truncating(double a, double b) {
  constexpr int kExtraBits = DBL_MANT_DIG - FLT_MANT_DIG;
  return std::bit_cast<double>(std::bit_cast<uint64_t>(a + b) >> kExtraBits << kExtraBits);
}

int lane_id();
void sync_warp();
float shuffle(float value, int source_lane);
unsigned ballot(bool vote);
/// ldmatrix.m8n8.x4
void load_matrices(uint32_t* words, const void* row, bool transposed);
/// mma.m16n8k16.row.col, from bf16 into f32
void multiply_add(float* c, const uint32_t* a, uint32_t b0, uint32_t b1);

}  // namespace weft::cuda_host
