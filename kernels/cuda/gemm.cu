// One GEMM for the linear layers. Column and row parallel layers differ in which dimension of the weight is a shard,
// and forward and backward in which operands are transposed; to this kernel they are sizes, strides and two flags.

#include "weft/kernels/cuda/bands.cuh"
#include "weft/kernels/cuda/gemm_tile.cuh"
#include "weft/kernels/cuda/launchers.h"
#include "weft/kernels/cuda/live_rows.h"

namespace weft::detail::cuda {
namespace {

template <class A, class B>
__global__ void __launch_bounds__(kGemmThreads, 1) gemm_kernel(View a, View b, View bias, View out, LiveRows live) {
  const TilePlace place = place_in_bands(blockIdx.x, gemm_tiles(out.rows), gemm_tiles(out.cols));
  const int64_t top = int64_t{place.down} * kGemmTile;
  const int64_t left = int64_t{place.across} * kGemmTile;
  const int64_t rows = live.of(a.rows), depth = A::kTransposed ? rows : a.cols;
  if (A::kTransposed ? rows == 0 && live.may_be_none : top >= rows) return;
  multiply_tile<A, B>(a, b, bias, out, top, left, depth);
}

template <class A, class B>
void launch_gemm(const Queue& queue, View a, View b, View bias, View out, LiveRows live) {
  const int64_t tiles = gemm_tiles(out.rows) * gemm_tiles(out.cols);
  launch(queue, gemm_kernel<A, B>, gemm_grid<A, B>(tiles), a, b, bias, out, live);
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
