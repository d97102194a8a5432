#pragma once

#include <bit>

#include "weft/kernels/cuda/pack.cuh"

// The two ways in which memory-bound kernels share out a matrix: a thread to a pack, or a team of threads to a row.

namespace weft::cuda {

inline Grid pack_grid(int64_t rows, int64_t cols) {
  return {ceil_div<int64_t>(rows * ceil_div<int64_t>(cols, kPack), kBlockThreads)};
}

struct Position {
  int64_t row;
  int64_t col;
};

/// Where this thread's pack starts. The spare threads of the last block are past the last row.
__device__ inline Position pack_position(int64_t cols) {
  const uint64_t index = uint64_t{blockIdx.x} * kBlockThreads + threadIdx.x;
  const uint64_t packs = ceil_div<uint64_t>(cols, kPack);
  return {static_cast<int64_t>(index / packs), static_cast<int64_t>(index % packs * kPack)};
}

/// A team is blockDim.x threads, a power of two that gives each about two packs or more.
inline Grid team_grid(int64_t rows, int64_t cols) {
  const auto team = std::bit_ceil<unsigned>(least<int64_t>(cols / (2 * kPack), kBlockThreads));
  const unsigned teams = kBlockThreads / team;
  return {ceil_div<int64_t>(rows, teams), {team, teams}, kBlockThreads / kWarp * sizeof(float)};
}

/// The spare teams of the last block are past the last row. They still take part in reductions.
__device__ inline int64_t team_index() { return int64_t{blockIdx.x} * blockDim.y + threadIdx.y; }

__device__ inline bool leads_team() { return threadIdx.x == 0; }

/// Calls body(col) for this thread's share of the packs in a row.
template <class Body>
__device__ void for_my_packs(int64_t cols, Body body) {
  for (int64_t col = threadIdx.x * kPack; col < cols; col += blockDim.x * kPack) body(col);
}

struct Plus {
  __device__ float operator()(float a, float b) const { return a + b; }
};

struct Larger {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

/// Combines the values of each run of `lanes` lanes, a power of two, and gives the result to them all.
template <class Combine>
__device__ float reduce_lanes(float value, int lanes, Combine combine) {
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kWholeWarp, value, distance));
  }
  return value;
}

/// The same over a team. The whole block must call it.
template <class Combine>
__device__ float reduce_team(float value, Combine combine) {
  value = reduce_lanes(value, least<int>(blockDim.x, kWarp), combine);
  const int warps = blockDim.x / kWarp;
  if (warps <= 1) return value;
  float* partial = &shared<float>() + threadIdx.y * warps;
  if (threadIdx.x % kWarp == 0) partial[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = partial[0];
  for (int warp = 1; warp < warps; ++warp) value = combine(value, partial[warp]);
  __syncthreads();  // The next reduction overwrites `partial`.
  return value;
}

/// Rows cut into runs of `width` columns (heads, say) and numbered row by row.
struct Runs {
  int64_t per_row;
  int64_t width;

  /// Absent past the last run.
  __device__ View of(const View& view, int64_t index) const {
    return part_of(view, index / per_row, index % per_row * width, 1, width);
  }
  /// A run's element of a [rows, per_row] matrix.
  __device__ View cell_of(const View& view, int64_t index) const { return Runs{per_row, 1}.of(view, index); }
};

}  // namespace weft::cuda
