// Our GEMM in FP8. It serves the experts, for which cuBLASLt has no call, and the sizes that cuBLASLt refuses.

#include "weft/kernels/cuda/bands.cuh"
#include "weft/kernels/cuda/fp8.h"
#include "weft/kernels/cuda/gemm_tile.cuh"

namespace weft::detail::cuda {
namespace {

using CodeSlice = Slice<Fp8Pair, false>;

/// A group's codes in an operand that has been transposed.
__device__ View codes_of_group(View codes, const formulas::Groups& groups, int group) {
  constexpr int kGrain = Fp8Product::kDepthGrain;
  codes.data = address_of(codes, 0, groups.first_task(group, kGrain) * kGrain / 2);
  codes.cols = round_up<int64_t>(groups.start(group + 1) - groups.start(group), 16) / 2;
  return codes;
}

/// A tile of the product of one group, whose rows of `out` begin at `first`.
__device__ void multiply_codes(const View& a, const float* a_scales, const View& b, const float* b_scales,
                               const GemmOperands<>& all, int64_t first, int64_t top, int64_t left) {
  const View out = part_of(all.out, first, 0, a.rows, b.rows);
  multiply_tile<CodeSlice, CodeSlice>(a, b, all.bias, out, top, left, a.cols,
                                      [&](GemmSums& sums, int64_t row, int64_t col) {
                                        sums.for_each([&](float& sum, int i, int j) {
                                          sum = sum * a_scales[least(row + GemmSums::row(i), a.rows - 1)] *
                                                b_scales[least(col + GemmSums::col(j), b.rows - 1)];
                                        });
                                      });
}

__device__ View rows_from(View view, int64_t first, int64_t rows) {
  view.data = address_of(view, first, 0);
  view.rows = rows;
  return view;
}

/// For results whose rows are those of `a`. A row of tiles is one task of the groups.
__global__ void __launch_bounds__(kGemmThreads, 1) fp8_rows_kernel(Fp8Product product) {
  const GemmOperands<>& args = product.args;
  const formulas::Groups& groups = product.groups;
  const TilePlace place = place_in_bands(blockIdx.x, groups.most_tasks(kGemmTile), gemm_tiles(args.out.cols));
  const int group = groups.group_of_task(place.down, kGemmTile);
  const int64_t first = groups.start(group), rows = groups.start(group + 1) - first;
  const int64_t top = (place.down - groups.first_task(group, kGemmTile)) * kGemmTile;
  if (top >= rows) return;
  const int64_t first_line = product.options.transpose_b ? group * args.out.cols : 0;
  const View b = product.options.transpose_b ? rows_from(args.b, first_line, args.out.cols)
                                             : codes_of_group(args.b, product.weight_groups, group);
  multiply_codes(rows_from(args.a, first, rows), product.a_scales + first, b, product.b_scales + first_line, args,
                 first, top, int64_t{place.across} * kGemmTile);
}

/// For a stack of results, each of which sums over its group's rows.
__global__ void __launch_bounds__(kGemmThreads, 1) fp8_stack_kernel(Fp8Product product) {
  const GemmOperands<>& args = product.args;
  const unsigned down = gemm_tiles(args.a.rows), across = gemm_tiles(args.out.cols);
  const TilePlace place = place_in_bands(blockIdx.x % (down * across), down, across);
  const int group = blockIdx.x / (down * across);
  const View a = codes_of_group(args.a, product.groups, group), b = codes_of_group(args.b, product.groups, group);
  if (a.cols == 0 && args.out.accumulate && !args.bias) return;
  multiply_codes(a, product.a_scales, b, product.b_scales, args, group * a.rows, int64_t{place.down} * kGemmTile,
                 int64_t{place.across} * kGemmTile);
}

}  // namespace

void fp8_gemm(Queue queue, const Fp8Product& product) {
  const bool stacks = product.options.transpose_a;
  const int64_t down =
      stacks ? product.groups.count * gemm_tiles(product.args.a.rows) : product.groups.most_tasks(kGemmTile);
  launch(queue, stacks ? fp8_stack_kernel : fp8_rows_kernel,
         gemm_grid<CodeSlice, CodeSlice>(down * gemm_tiles(product.args.out.cols)), product);
}

}  // namespace weft::detail::cuda
