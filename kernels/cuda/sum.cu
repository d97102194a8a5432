// A long sum is cut into pieces whose results are summed in turn. The cuts depend on the shape alone, so the bits
// repeat.

#include "weft/kernels/cuda/grids.cuh"
#include "weft/kernels/cuda/launchers.h"

namespace weft::detail::cuda {
namespace {

constexpr int64_t kSummedCols = 16384;  // By one team.
constexpr int kRowsInFlight = 8;        // For each thread.
constexpr int kMostTeams = 32;          // In a block, which leaves each team 128 bytes of a row.
constexpr int64_t kBandRows = 512;      // For each block, where there are more than kMostRowsInLaunch.
constexpr int64_t kMostRowsInLaunch = 1024;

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

/// Row r of `out` is the sum of the r-th band of `band_rows` rows. A block has a strip of one band, blockDim.x vectors
/// wide, and its teams take the rows in turn.
template <class V>
__global__ void __launch_bounds__(kBlockThreads)
    sum_down_kernel(View in, View out, int64_t band_rows, unsigned strips, SumOptions options) {
  const int64_t band = blockIdx.x / strips, strip = int64_t{blockIdx.x % strips} * blockDim.x;
  const int width = least<int64_t>(in.cols / V::kWidth - strip, blockDim.x);
  const int64_t end = least((band + 1) * band_rows, in.rows);
  typename V::Floats total{};
#pragma unroll 1
  for (int64_t first = band * band_rows + threadIdx.y; first < end; first += kRowsInFlight * blockDim.y) {
    V terms[kRowsInFlight];
    unrolled<kRowsInFlight>([&](int k) {
      const int64_t row = first + k * blockDim.y;
      terms[k] = row_of<V>(in, row, width, strip).only_if(row < end).load(threadIdx.x);
    });
    total = V::Floats::of([&](int i) {
      float sum = 0;
      unrolled<kRowsInFlight>([&](int k) { sum += terms[k][i] * (options.squares ? terms[k][i] : 1.0F); });
      return total[i] + sum;
    });
  }
  store_sum_of_teams(total, out, band, strip);
}

void sum_bands(const Queue& queue, View in, View out, int64_t band_rows, SumOptions options) {
  with_vector(in.dtype, fills_vectors(in.cols, {in}), [&]<class V>(V /*type*/) {
    const auto teams = std::bit_ceil<unsigned>(least<int64_t>(ceil_div<int64_t>(band_rows, kRowsInFlight), kMostTeams));
    const unsigned team = kBlockThreads / teams, strips = grid_size(ceil_div<int64_t>(in.cols / V::kWidth, team));
    const Grid grid{strips * out.rows, {team, teams}, kTeamBytes + kBlockThreads * sizeof(typename V::Floats)};
    launch(queue, sum_down_kernel<V>, grid, in, out, band_rows, strips, options);
  });
}

/// One launch, or two if there are so many rows that the columns alone would leave most of the GPU idle.
void sum_down(Queue queue, View in, View out, SumOptions options) {
  if (in.rows <= kMostRowsInLaunch) return sum_bands(queue, in, out, in.rows, options);
  const View bands = queue.scratch(ceil_div(in.rows, kBandRows), in.cols);
  sum_bands(queue, in, bands, kBandRows, options);
  sum_bands(queue, bands, out, bands.rows, {});
}

}  // namespace

void sum(Queue queue, const UnaryOperands<>& args, SumOptions options) {
  if (args.out.size() == 0) return;
  if (args.out.cols > 1) return sum_down(queue, args.in, args.out, options);

  View in = args.in;
  if (args.out.rows == 1 && in.stride == in.cols) in = {in.data, 1, in.size(), in.size(), in.dtype};
  const bool finishes = in.rows <= args.out.rows && in.cols <= kSummedCols;
  const View partial = finishes ? args.out : queue.scratch(in.rows, ceil_div(in.cols, kSummedCols));
  launch(queue, sum_across_kernel, team_grid(partial.size(), least(in.cols, kSummedCols)), in, partial, options);
  if (!finishes) sum(queue, {.in = partial, .out = args.out}, {});
}

}  // namespace weft::detail::cuda
