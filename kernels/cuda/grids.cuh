#pragma once

#include <bit>
#include <cmath>

#include "weft/kernels/cuda/vector.cuh"

// The two ways in which memory-bound kernels share out a matrix: a thread to a pack, or a team of threads to a row.

namespace weft::detail::cuda {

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

/// The start of a block's shared memory is reduce_team's. `shared_after_teams` gives the rest.
constexpr size_t kTeamBytes = kWarp * sizeof(float);

template <class T>
__device__ T* shared_after_teams() {
  return reinterpret_cast<T*>(&shared<char>() + kTeamBytes);
}

/// A team for each row. A team is blockDim.x threads: at least `threads`, and a power of two or whole warps.
inline Grid teams_of(int64_t threads, int64_t rows) {
  const unsigned team = threads < kWarp ? std::bit_ceil<unsigned>(threads) : round_up<unsigned>(threads, kWarp);
  const unsigned teams = most(kBlockThreads / team, 1U);
  return {ceil_div<int64_t>(rows, teams), {team, teams}, kTeamBytes};
}

/// Teams that give each thread about two packs or more.
inline Grid team_grid(int64_t rows, int64_t cols) {
  return teams_of(least<int64_t>(cols / (2 * kPack), kBlockThreads), rows);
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
  static constexpr float kIdentity = 0;
  __device__ float operator()(float a, float b) const { return a + b; }
};

struct Larger {
  static constexpr float kIdentity = -INFINITY;
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

/// Combines the values of each run of `lanes` lanes, and gives the result to them all. `lanes` is a power of two, or
/// at least a warp.
template <class Combine>
__device__ float reduce_lanes(float value, int lanes, Combine combine) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    if (distance < lanes) value = combine(value, __shfl_xor_sync(kWholeWarp, value, distance));
  }
  return value;
}

/// The same over a team. The whole block must call it.
template <class Combine>
__device__ float reduce_team(float value, Combine combine) {
  value = reduce_lanes(value, blockDim.x, combine);
  const unsigned warps = blockDim.x / kWarp, lane = threadIdx.x % kWarp;
  if (warps <= 1) return value;
  float* partial = &shared<float>() + threadIdx.y * warps;
  if (lane == 0) partial[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = Combine::kIdentity;
  if (lane < warps) value = partial[lane];
  __syncthreads();  // The next reduction overwrites `partial`.
  return reduce_lanes(value, kWarp, combine);
}

/// Each team holds blockDim.x neighbouring vectors. This sums them over the block's teams, in order, into a row of
/// `out` (+) from vector `first` on. The whole block must call it, with a vector of shared memory for each thread.
template <int Width>
__device__ void store_sum_of_teams(const Vector<float, Width>& mine, const View& out, int64_t row, int64_t first) {
  const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x, cols = blockDim.x * Width;
  shared_after_teams<Vector<float, Width>>()[thread] = mine;
  __syncthreads();
#pragma unroll 1
  for (unsigned col = thread; col < cols; col += blockDim.x * blockDim.y) {
    float total = 0;
    for (unsigned team = 0; team < blockDim.y; ++team) total += shared_after_teams<float>()[team * cols + col];
    store_one(out, row, first * Width + col, total);
  }
  __syncthreads();  // The next call overwrites the vectors.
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

}  // namespace weft::detail::cuda
