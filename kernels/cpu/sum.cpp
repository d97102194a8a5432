#include <numeric>

#include "weft/kernels/cpu/cpu_kernels.h"
#include "weft/kernels/cpu/runs.h"
#include "weft/kernels/cpu/simd.h"

// A run is summed in floats and the runs in doubles, so that the error does not grow with the size.

namespace weft::detail::cpu {
namespace {

double sum_runs(const View& in, Range part, bool squares) {
  double total = 0;
  vectorized([&] {
    RunBuffer buffer;
    Runs(in).for_each(part, [&](int64_t row, Range cols) {
      const float* const x = load(in, row, cols, buffer.values);
      total += squares ? sum_of(cols.size(), [&](int64_t i) { return x[i] * x[i]; })
                       : sum_of(cols.size(), [&](int64_t i) { return x[i]; });
    });
  });
  return total;
}

void store_total(const View& out, int64_t row, double total) {
  const auto value = static_cast<float>(total);
  store(out, row, {0, 1}, &value);
}

void sum_columns(const View& in, Range cols, const View& out, bool squares) {
  vectorized([&] {
    double totals[kRun] = {};
    RunBuffer buffer;
    for (int64_t row = 0; row < in.rows; ++row) {
      const float* const x = load(in, row, cols, buffer.values);
      for_lanes(cols.size(), [&](int64_t i) { totals[i] += squares ? x[i] * x[i] : x[i]; });
    }
    for_lanes(cols.size(), [&](int64_t i) { buffer.values[i] = static_cast<float>(totals[i]); });
    store(out, 0, cols, buffer.values);
  });
}

}  // namespace

void CpuKernels::sum(const UnaryOperands<>& args, SumOptions options) {
  if (args.out.size() == 1) {
    const View flat = flattened(args.in);
    const Runs runs(flat);
    const int64_t tasks = workers_.tasks_for(runs.count(), args.in.size());
    auto* const totals = static_cast<double*>(workers_.shared_matrix(tasks, 2).data);
    workers_.run(tasks, [&](int64_t task) {
      totals[task] = sum_runs(flat, part_of(runs.count(), task, tasks), options.squares);
    });
    store_total(args.out, 0, std::accumulate(totals, totals + tasks, 0.0));
  } else if (args.out.cols == 1) {
    workers_.split(args.out.rows, args.in.cols, [&](Range rows) {
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        const View one = rows_of(args.in, {row, row + 1});
        store_total(args.out, row, sum_runs(one, {0, Runs(one).count()}, options.squares));
      }
    });
  } else {
    constexpr int64_t kGrain = 128;
    const int64_t tasks = workers_.tasks_for(ceil_div(args.out.cols, kGrain), args.in.size());
    workers_.run(tasks, [&](int64_t task) {
      for_pieces(part_of(args.out.cols, task, tasks, kGrain), kRun,
                 [&](Range cols) { sum_columns(args.in, cols, args.out, options.squares); });
    });
  }
}

void CpuKernels::count(const UnaryOperands<>& args, CountOptions options) {
  int32_t& result = *args.out.row<int32_t>(0);
  int64_t total = args.out.accumulate ? result : 0;
  for (int64_t row = 0; row < args.in.rows; ++row) {
    for (const int32_t value : std::span(args.in.row<int32_t>(row), args.in.cols))
      total += options.non_negative ? int32_t{value >= 0} : value;
  }
  result = static_cast<int32_t>(total);
}

}  // namespace weft::detail::cpu
