// A long sum is cut into pieces whose results are summed in turn. The cuts depend on the shape alone, so the bits
// repeat.

#include "weft/kernels/cuda/grids.cuh"
#include "weft/kernels/cuda/launchers.h"

namespace weft::cuda {
namespace {

constexpr int64_t kSummedCols = 16384;  // By one team.
constexpr int64_t kSummedRows = 32;     // By one thread.

__device__ Pack term_of(const Pack& pack, SumOptions options) { return options.squares ? pack * pack : pack; }

/// Element (r, c) of `out` is the sum of row r's c-th run of kSummedCols.
__global__ void __launch_bounds__(kBlockThreads) sum_across_kernel(View in, View out, SumOptions options) {
  const Runs runs{out.cols, kSummedCols};
  const View run = runs.of(in, team_index());
  Pack total{};
  for_my_packs(run.cols, [&](int64_t col) { total = total + term_of(load(run, 0, col), options); });
  const float result = reduce_team(sum_of(total), Plus{});
  if (leads_team()) store_one(runs.cell_of(out, team_index()), 0, 0, result);
}

/// Row r of `out` is the sum of the r-th run of kSummedRows rows.
__global__ void __launch_bounds__(kBlockThreads) sum_down_kernel(View in, View out, SumOptions options) {
  const Position at = pack_position(out.cols);
  if (at.row >= out.rows) return;
  const View run = part_of(in, at.row * kSummedRows, at.col, kSummedRows, kPack);
  store(out, at.row, at.col, sum_of_rows(run, [&](const Pack& pack) { return term_of(pack, options); }));
}

}  // namespace

void sum(Queue queue, const UnaryOperands<>& args, SumOptions options) {
  if (args.out.size() == 0) return;
  View in = args.in;
  if (args.out.cols > 1) {
    const View partial = in.rows > kSummedRows ? queue.scratch(ceil_div(in.rows, kSummedRows), in.cols) : args.out;
    launch(queue, sum_down_kernel, pack_grid(partial.rows, partial.cols), in, partial, options);
    if (partial.rows > 1) sum(queue, {.in = partial, .out = args.out}, {});
    return;
  }

  if (args.out.rows == 1 && in.stride == in.cols) in = {in.data, 1, in.size(), in.size(), in.dtype};
  const bool finishes = in.rows <= args.out.rows && in.cols <= kSummedCols;
  const View partial = finishes ? args.out : queue.scratch(in.rows, ceil_div(in.cols, kSummedCols));
  launch(queue, sum_across_kernel, team_grid(partial.size(), least(in.cols, kSummedCols)), in, partial, options);
  if (!finishes) sum(queue, {.in = partial, .out = args.out}, {});
}

}  // namespace weft::cuda
