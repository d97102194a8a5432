// A team passes over its run twice, first for a sum and then for the results. The second pass finds it in cache.
// Centring takes one more, so that a large mean costs the variance no precision.

#include "weft/kernels/cuda/grids.cuh"
#include "weft/kernels/cuda/launchers.h"
#include "weft/kernels/row_formulas.h"

namespace weft::cuda {
namespace {

constexpr int64_t kNormBackwardBlocks = 512;  // Enough to fill a GPU, and few enough that their sums stay in L2.

template <bool kCentred>
__global__ void __launch_bounds__(kBlockThreads)
    norm_kernel(View xs, View residuals, View weight, View bias, View totals, View outs, View means, View inverses,
                NormOptions options) {
  const Runs runs{outs.cols / weight.cols, weight.cols};
  const View x = runs.of(xs, team_index());
  const View residual = runs.of(residuals, team_index());
  const View total = residual ? runs.of(totals, team_index()) : x;
  const View out = runs.of(outs, team_index());

  float squares = 0, mean = 0;
  for_my_packs(x.cols, [&](int64_t col) {
    const auto in = load_each(0, col, x, residual);
    const PackBits rounded = encode(in.pack[0] + in.pack[1], x.dtype);
    if (residual) put(total, 0, col, rounded);
    const Pack pack = decode(rounded, x.dtype);
    kCentred ? mean += sum_of(pack) : squares += sum_of(pack * pack);
  });
  if constexpr (kCentred) {
    mean = reduce_team(mean, Plus{}) / static_cast<float>(weight.cols);
    if (leads_team()) store_one(runs.cell_of(means, team_index()), 0, 0, mean);
    for_my_packs(x.cols, [&](int64_t col) {
      const Pack pack = load(total, 0, col);
      const Pack centred = make_pack([&](int i) { return col + i < x.cols ? pack.value[i] - mean : 0.0F; });
      squares += sum_of(centred * centred);
    });
  }
  const float inverse = formulas::inverse_rms(reduce_team(squares, Plus{}), weight.cols, options.epsilon);
  if (leads_team()) store_one(runs.cell_of(inverses, team_index()), 0, 0, inverse);

  for_my_packs(x.cols, [&](int64_t col) {
    const auto in = load_each(0, col, total, weight, bias);
    store(out, 0, col,
          make_pack([&](int i) { return formulas::rms_norm(in(0, i) - mean, in(1, i), inverse) + in(2, i); }));
  });
}

/// Each team takes many runs, and sums their shares of the weight's gradient in its own row of `shares`.
template <bool kCentred>
__global__ void __launch_bounds__(kBlockThreads)
    norm_backward_kernel(View grad_outs, View xs, View weight, View means, View inverses, View grad_xs, View shares) {
  const Runs runs{xs.cols / weight.cols, weight.cols};
  View share = part_of(shares, team_index(), 0, 1, weight.cols);
  for (int64_t run = team_index(); run - threadIdx.y < xs.rows * runs.per_row; run += gridDim.x * blockDim.y) {
    const View grad_out = runs.of(grad_outs, run);
    const View x = runs.of(xs, run);
    const View grad_x = runs.of(grad_xs, run);
    const float inverse = x ? load_one(runs.cell_of(inverses, run), 0, 0) : 0.0F;
    const float mean = kCentred && x ? load_one(runs.cell_of(means, run), 0, 0) : 0.0F;

    float projection = 0, drift = 0;
    for_my_packs(x.cols, [&](int64_t col) {
      const auto in = load_each(0, col, grad_out, x, weight);
      const Pack term =
          make_pack([&](int i) { return formulas::rms_norm_grad_weight(in(0, i), in(1, i) - mean, inverse); });
      projection += sum_of(term * in.pack[2]);
      if constexpr (kCentred) drift += sum_of(in.pack[0] * in.pack[2]);
      store(share, 0, col, term);
    });
    share.accumulate = true;
    projection = reduce_team(projection, Plus{}) / static_cast<float>(weight.cols);
    if constexpr (kCentred) drift = reduce_team(drift, Plus{}) / static_cast<float>(weight.cols);

    for_my_packs(grad_x.cols, [&](int64_t col) {
      const auto in = load_each(0, col, grad_out, x, weight);
      store(grad_x, 0, col, make_pack([&](int i) {
              return formulas::rms_norm_grad_x(in(0, i), in(1, i) - mean, in(2, i), inverse, projection, drift);
            }));
    });
  }
}

}  // namespace

void layer_norm(Queue queue, const NormOperands<>& args, NormOptions options) {
  if (args.out.size() == 0) return;
  const auto kernel = args.means ? norm_kernel<true> : norm_kernel<false>;
  launch(queue, kernel, team_grid(args.out.size() / args.weight.cols, args.weight.cols), args.x, args.residual,
         args.weight, args.bias, args.total, args.out, args.means, args.inverse_rms, options);
}

void layer_norm_backward(Queue queue, const NormBackwardOperands<>& args) {
  if (args.weight.cols == 0) return;
  const int64_t runs = args.x.size() / args.weight.cols;
  Grid grid = team_grid(runs, args.weight.cols);
  grid.blocks = least(grid.blocks, kNormBackwardBlocks);
  const View shares =
      args.grad_weight ? queue.scratch(least(runs, grid.blocks * grid.threads.y), args.weight.cols) : View{};
  launch(queue, args.means ? norm_backward_kernel<true> : norm_backward_kernel<false>, grid, args.grad_out, args.x,
         args.weight, args.means, args.inverse_rms, args.grad_x, shares);
  if (args.grad_weight) sum(queue, {.in = shares, .out = args.grad_weight}, {});
}

}  // namespace weft::cuda
