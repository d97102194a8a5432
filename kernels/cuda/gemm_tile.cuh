#pragma once

#include "weft/kernels/cuda/tile.cuh"

// One block's share of a matrix product: the main loop of our portable GEMM, and of the grouped one.

namespace weft::detail::cuda {

constexpr int kGemmTile = 128;  // A block computes a square of the result, and each of its four warps a quarter.
constexpr int kGemmQuarter = kGemmTile / 2;
constexpr int kGemmThreads = 4 * kWarp;
constexpr int kGemmStages = 4;  // While one slice of the operands is multiplied, the next three are on their way.

using GemmSums = Fragment<kGemmQuarter, kGemmQuarter>;

/// A slice of one operand, kept as it lies in memory: [outer, depth], or [depth, outer] if transposed.
template <class T, bool Transposed>
struct Slice {
  static constexpr bool kTransposed = Transposed;
  static constexpr int kDepth = 64 / sizeof(T);
  std::conditional_t<Transposed, Tile<T, kDepth, kGemmTile>, Tile<T, kGemmTile, kDepth>> tile;

  __device__ void start_load(const View& source, int64_t outer, int64_t depth) {
    tile.template start_load<kGemmThreads>(source, Transposed ? depth : outer, Transposed ? outer : depth);
  }
  __device__ auto from(int outer) const {
    if constexpr (Transposed) {
      return tile.cols_from(outer);
    } else {
      return tile.rows_from(outer);
    }
  }
};

template <class A, class B>
struct GemmStages {
  A a[kGemmStages];
  B b[kGemmStages];
};

WEFT_HOST_DEVICE inline int64_t gemm_tiles(int64_t extent) { return ceil_div<int64_t>(extent, kGemmTile); }

template <class A, class B>
Grid gemm_grid(int64_t blocks) {
  return {blocks, kGemmThreads, most(sizeof(GemmStages<A, B>), kGemmThreads / kWarp * sizeof(GemmSums::Staging))};
}

struct KeepSums {
  __device__ void operator()(GemmSums& /*sums*/, int64_t /*top*/, int64_t /*left*/) const {}
};

/// Computes the tile of out (+) = a bᵀ + bias that starts at (top, left), where A and B are the Slices of the operands.
/// The whole block must call it, and must meet at a barrier before it calls it again. Each warp may `adjust` its sums
/// before the bias is added.
template <class A, class B, class Adjust = KeepSums>
__device__ void multiply_tile(const View& a, const View& b, const View& bias, const View& out, int64_t top,
                              int64_t left, int64_t depth, Adjust adjust = {}) {
  const int warp_top = warp_index() / 2 * kGemmQuarter;
  const int warp_left = warp_index() % 2 * kGemmQuarter;
  const View mine = part_of(out, top + warp_top, left + warp_left, kGemmQuarter, kGemmQuarter);

  auto& stages = shared<GemmStages<A, B>>();
  GemmSums sums;
  const int64_t slices = ceil_div<int64_t>(depth, A::kDepth);
#pragma unroll 1
  for (int64_t slice = 1 - kGemmStages; slice < slices; ++slice) {
    // After the barrier this slice has arrived, and nobody still reads the last one, whose stage is filled next.
    ptx::wait_for_copies<kGemmStages - 2>();
    __syncthreads();
    if (const int64_t ahead = slice + kGemmStages - 1; ahead < slices) {
      const unsigned stage = static_cast<unsigned>(ahead) % kGemmStages;
      stages.a[stage].start_load(a, top, ahead * A::kDepth);
      stages.b[stage].start_load(b, left, ahead * A::kDepth);
    }
    ptx::commit_copies();
    if (slice < 0 || !mine) continue;
    const unsigned stage = static_cast<unsigned>(slice) % kGemmStages;
    sums.add_product<A::kDepth>(stages.a[stage].from(warp_top), stages.b[stage].from(warp_left));
  }
  adjust(sums, top + warp_top, left + warp_left);
  sums.write(mine, part_of(bias, 0, left + warp_left, 1, kGemmQuarter));
}

}  // namespace weft::detail::cuda
