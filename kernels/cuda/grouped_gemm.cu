// A GEMM for each expert in one launch. The host doesn't know the groups' sizes, so it launches enough blocks for any
// routing, and each block finds its own work in the offsets.

#include "weft/kernels/cuda/bands.cuh"
#include "weft/kernels/cuda/gemm_tile.cuh"
#include "weft/kernels/cuda/launchers.h"
#include "weft/kernels/experts.h"

namespace weft::detail::cuda {
namespace {

/// For results whose rows are the piece's. A row of tiles is one task of `groups`, so no tile spans two experts.
template <class A, class B>
__global__ void __launch_bounds__(kGemmThreads, 1)
    grouped_rows_kernel(GroupedGemmOperands<> args, formulas::Groups groups) {
  const TilePlace place = place_in_bands(blockIdx.x, groups.most_tasks(kGemmTile), gemm_tiles(args.out.cols));
  if (groups.live_rows() == 0 || place.down >= groups.first_task(groups.count, kGemmTile)) return;
  const int group = groups.group_of_task(place.down, kGemmTile);
  const int64_t top = (place.down - groups.first_task(group, kGemmTile)) * kGemmTile;
  const GemmOperands<> own = formulas::gemm_of_group(args, {.transpose_b = !B::kTransposed}, group, groups.start(group),
                                                     groups.start(group + 1));
  if (top >= own.out.rows) return;
  multiply_tile<A, B>(own.a, own.b, {}, own.out, top, int64_t{place.across} * kGemmTile, own.a.cols);
}

/// For a stack of results, each of which sums over its group's rows. A block computes the same tile of every
/// `group_step`-th group, since passing over an empty group is cheaper than starting a block for it.
template <class A>
__global__ void __launch_bounds__(kGemmThreads, 1)
    grouped_stack_kernel(GroupedGemmOperands<> args, formulas::Groups groups, int group_step) {
  if (args.out.accumulate && groups.live_rows() == 0) return;
  const unsigned down = gemm_tiles(args.a.cols), across = gemm_tiles(args.out.cols);
  const TilePlace place = place_in_bands(blockIdx.x % (down * across), down, across);
#pragma unroll 1
  for (int group = blockIdx.x / (down * across); group < groups.count; group += group_step) {
    const GemmOperands<> own =
        formulas::gemm_of_group(args, {.transpose_a = true}, group, groups.start(group), groups.start(group + 1));
    if (own.a.rows == 0 && args.out.accumulate) continue;
    multiply_tile<A, A>(own.a, own.b, {}, own.out, int64_t{place.down} * kGemmTile, int64_t{place.across} * kGemmTile,
                        own.a.rows);
    __syncthreads();
  }
}

template <class A, class B>
void launch_grouped_rows(const Queue& queue, const GroupedGemmOperands<>& args, const formulas::Groups& groups) {
  launch(queue, grouped_rows_kernel<A, B>, gemm_grid<A, B>(groups.most_tasks(kGemmTile) * gemm_tiles(args.out.cols)),
         args, groups);
}

template <class A>
void launch_grouped_stack(const Queue& queue, const GroupedGemmOperands<>& args, const formulas::Groups& groups) {
  constexpr int64_t kBlocksPerMultiprocessor = 16;  // Enough to even out groups of different sizes.
  const int64_t tiles = gemm_tiles(args.a.cols) * gemm_tiles(args.out.cols);
  const int64_t blocks = kBlocksPerMultiprocessor * attribute_of_gpu(cudaDevAttrMultiProcessorCount);
  const auto step = static_cast<int>(least<int64_t>(ceil_div(blocks, tiles), groups.count));
  launch(queue, grouped_stack_kernel<A>, gemm_grid<A, A>(tiles * step), args, groups, step);
}

}  // namespace

void grouped_gemm(Queue queue, const GroupedGemmOperands<>& args, GemmOptions options) {
  const formulas::Groups groups(args.offsets, options.first_row, args.a.rows);
  with_float_type(args.a.dtype, [&]<class T>(T /*element*/) {
    using Plain = Slice<T, false>;
    using Transposed = Slice<T, true>;
    if (options.transpose_a) return launch_grouped_stack<Transposed>(queue, args, groups);
    if (options.transpose_b) return launch_grouped_rows<Plain, Plain>(queue, args, groups);
    launch_grouped_rows<Plain, Transposed>(queue, args, groups);
  });
}

}  // namespace weft::detail::cuda
