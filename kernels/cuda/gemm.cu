// One GEMM for the linear layers. Column and row parallel layers differ in which dimension of the weight is a shard,
// and forward and backward in which operands are transposed; to this kernel they are sizes, strides and two flags.

#include "weft/kernels/cuda/bands.cuh"
#include "weft/kernels/cuda/launchers.h"
#include "weft/kernels/cuda/live_rows.h"
#include "weft/kernels/cuda/tile.cuh"

namespace weft::detail::cuda {
namespace {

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

template <class A, class B>
__global__ void __launch_bounds__(kGemmThreads, 1) gemm_kernel(View a, View b, View bias, View out, LiveRows live) {
  const TilePlace place =
      place_in_bands(blockIdx.x, ceil_div<int64_t>(out.rows, kGemmTile), ceil_div<int64_t>(out.cols, kGemmTile));
  const int64_t top = int64_t{place.down} * kGemmTile;
  const int64_t left = int64_t{place.across} * kGemmTile;
  const int64_t rows = live.of(a.rows), depth = A::kTransposed ? rows : a.cols;
  if (A::kTransposed ? rows == 0 && live.may_be_none : top >= rows) return;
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
  sums.write(mine, part_of(bias, 0, left + warp_left, 1, kGemmQuarter));
}

template <class A, class B>
void launch_gemm(const Queue& queue, View a, View b, View bias, View out, LiveRows live) {
  const int64_t tiles = ceil_div<int64_t>(out.rows, kGemmTile) * ceil_div<int64_t>(out.cols, kGemmTile);
  const size_t shared_bytes = most(sizeof(GemmStages<A, B>), kGemmThreads / kWarp * sizeof(GemmSums::Staging));
  launch(queue, gemm_kernel<A, B>, {tiles, kGemmThreads, shared_bytes}, a, b, bias, out, live);
}

template <class T>
auto gemm_launcher(GemmOptions options) {
  // The kernel computes a bᵀ, so a plain b is the one that lies [depth, outer].
  using Plain = Slice<T, false>;
  using Transposed = Slice<T, true>;
  if (options.transpose_a) {
    return options.transpose_b ? launch_gemm<Transposed, Plain> : launch_gemm<Transposed, Transposed>;
  }
  return options.transpose_b ? launch_gemm<Plain, Plain> : launch_gemm<Plain, Transposed>;
}

}  // namespace

void gemm(Queue queue, const GemmOperands<>& args, GemmOptions options) {
  with_float_type(args.a.dtype, [&](auto element) {
    gemm_launcher<decltype(element)>(options)(queue, args.a, args.b, args.bias, args.out, LiveRows(args, options));
  });
}

}  // namespace weft::detail::cuda
