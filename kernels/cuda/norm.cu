// A team passes over its run twice, first for a sum and then for the results. The second pass finds it in cache.

#include "weft/kernels/cuda/grids.cuh"
#include "weft/kernels/cuda/launchers.h"
#include "weft/kernels/row_formulas.h"

namespace weft::cuda {
namespace {

constexpr int64_t kNormBackwardBlocks = 512;  // Enough to fill a GPU, and few enough that their sums stay in L2.

__global__ void __launch_bounds__(kBlockThreads)
    rms_norm_kernel(View xs, View residuals, View weight, View totals, View outs, View inverses, NormOptions options) {
  const Runs runs{xs.cols / weight.cols, weight.cols};
  const View x = runs.of(xs, team_index());
  const View residual = runs.of(residuals, team_index());
  const View total = residual ? runs.of(totals, team_index()) : x;
  const View out = runs.of(outs, team_index());

  float squares = 0;
  for_my_packs(x.cols, [&](int64_t col) {
    const auto in = load_each(0, col, x, residual);
    const PackBits rounded = encode(in.pack[0] + in.pack[1], x.dtype);
    if (residual) put(total, 0, col, rounded);
    const Pack pack = decode(rounded, x.dtype);
    squares += sum_of(pack * pack);
  });
  const float inverse = formulas::inverse_rms(reduce_team(squares, Plus{}), weight.cols, options.epsilon);
  if (leads_team()) store_one(runs.cell_of(inverses, team_index()), 0, 0, inverse);

  for_my_packs(x.cols, [&](int64_t col) {
    const auto in = load_each(0, col, total, weight);
    store(out, 0, col, make_pack([&](int i) { return formulas::rms_norm(in(0, i), in(1, i), inverse); }));
  });
}

/// Each team takes many runs, and sums their shares of the weight's gradient in its own row of `shares`.
__global__ void __launch_bounds__(kBlockThreads)
    rms_norm_backward_kernel(View grad_outs, View xs, View weight, View inverses, View grad_xs, View shares) {
  const Runs runs{xs.cols / weight.cols, weight.cols};
  View share = part_of(shares, team_index(), 0, 1, weight.cols);
  for (int64_t run = team_index(); run - threadIdx.y < xs.rows * runs.per_row; run += gridDim.x * blockDim.y) {
    const View grad_out = runs.of(grad_outs, run);
    const View x = runs.of(xs, run);
    const View grad_x = runs.of(grad_xs, run);
    const float inverse = x ? load_one(runs.cell_of(inverses, run), 0, 0) : 0.0F;

    float projection = 0;
    for_my_packs(x.cols, [&](int64_t col) {
      const auto in = load_each(0, col, grad_out, x, weight);
      const Pack term = make_pack([&](int i) { return formulas::rms_norm_grad_weight(in(0, i), in(1, i), inverse); });
      projection += sum_of(term * in.pack[2]);
      store(share, 0, col, term);
    });
    share.accumulate = true;
    projection = reduce_team(projection, Plus{}) / static_cast<float>(weight.cols);

    for_my_packs(grad_x.cols, [&](int64_t col) {
      const auto in = load_each(0, col, grad_out, x, weight);
      store(grad_x, 0, col, make_pack([&](int i) {
              return formulas::rms_norm_grad_x(in(0, i), in(1, i), in(2, i), inverse, projection);
            }));
    });
  }
}

}  // namespace

void rms_norm(Queue queue, View x, View residual, View weight, View total, View out, View inverse_rms,
              NormOptions options) {
  if (x.size() == 0) return;
  launch(queue, rms_norm_kernel, team_grid(x.size() / weight.cols, weight.cols), x, residual, weight, total, out,
         inverse_rms, options);
}

void rms_norm_backward(Queue queue, View grad_out, View x, View weight, View inverse_rms, View grad_x,
                       View grad_weight) {
  if (weight.cols == 0) return;
  const int64_t runs = x.size() / weight.cols;
  Grid grid = team_grid(runs, weight.cols);
  grid.blocks = least(grid.blocks, kNormBackwardBlocks);
  const View shares = grad_weight ? queue.scratch(least(runs, grid.blocks * grid.threads.y), weight.cols) : View{};
  launch(queue, rms_norm_backward_kernel, grid, grad_out, x, weight, inverse_rms, grad_x, shares);
  if (grad_weight) sum(queue, shares, grad_weight, {});
}

}  // namespace weft::cuda
