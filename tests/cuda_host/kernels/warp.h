#pragma once

#include <cstdint>

// The instructions that a warp runs together, as the PTX manual defines them.

namespace weft::cuda_host {

int lane_id();
void sync_warp();
float shuffle(float value, int source_lane);
unsigned ballot(bool vote);
/// ldmatrix.m8n8.x4
void load_matrices(uint32_t* words, const void* row, bool transposed);
/// mma.m16n8k16.row.col, from bf16 into f32
void multiply_add(float* c, const uint32_t* a, uint32_t b0, uint32_t b1);

}  // namespace weft::cuda_host
