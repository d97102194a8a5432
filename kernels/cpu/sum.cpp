#include <atomic>
#include <numeric>
#include <utility>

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

/// Sums each of `cols` over a few `rows`.
void sum_few_rows(const View& in, Range rows, Range cols, float* sums, bool squares) {
  constexpr int64_t kRowsAhead = 8;
  RunBuffer buffer;
  std::fill_n(sums, cols.size(), 0.0F);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    if (row + kRowsAhead < in.rows) prefetch(in, row + kRowsAhead, cols);
    const float* const x = load(in, row, cols, buffer.values);
    squares ? for_lanes(cols.size(), [&](int64_t i) { sums[i] += x[i] * x[i]; })
            : for_lanes(cols.size(), [&](int64_t i) { sums[i] += x[i]; });
  }
}

void sum_columns(const View& in, Range cols, const View& out, bool squares) {
  constexpr int64_t kFewRows = 16;
  RunBuffer sums;
  vectorized([&] {
    if (in.rows <= kFewRows) return sum_few_rows(in, {0, in.rows}, cols, sums.values, squares);
    double totals[kRun] = {};
    for_pieces({0, in.rows}, kFewRows, [&](Range rows) {
      sum_few_rows(in, rows, cols, sums.values, squares);
      for_lanes(cols.size(), [&](int64_t i) { totals[i] += sums.values[i]; });
    });
    for_lanes(cols.size(), [&](int64_t i) { sums.values[i] = static_cast<float>(totals[i]); });
  });
  store(out, 0, cols, sums.values);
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
    // Short pieces of rows are slow to read, so a thread takes one wide piece.
    constexpr int64_t kGrain = 128;
    const int64_t tasks =
        workers_.tasks_for(std::min<int64_t>(ceil_div(args.out.cols, kGrain), workers_.threads()), args.in.size());
    workers_.run(tasks, [&](int64_t task) {
      for_pieces(part_of(args.out.cols, task, tasks, kGrain), kRun,
                 [&](Range cols) { sum_columns(args.in, cols, args.out, options.squares); });
    });
  }
}

void CpuKernels::count(const UnaryOperands<>& args, CountOptions options) {
  if (!args.out.accumulate && args.out.size() > 0) set_to_zero(args.out);
  const bool by_column = args.out.cols != 1, whole = args.out.size() == 1;
  const View in = whole ? flattened(args.in) : args.in;
  const Runs runs(in);
  if (args.out.size() == 0 || in.size() == 0) return;
  const auto term = [options](int32_t value) -> uint32_t { return options.non_negative ? value >= 0 : value; };
  if (by_column) {
    return workers_.split(in.cols, in.rows, [&](Range cols) {
      uint32_t* const totals = args.out.row<uint32_t>(0) + cols.begin;
      for (int64_t row = 0; row < in.rows; ++row) {
        const int32_t* const values = in.row<int32_t>(row) + cols.begin;
        for_lanes(cols.size(), [&](int64_t i) { totals[i] += term(values[i]); });
      }
    });
  }
  // Sums of integers are the same in any order, so tasks may add to one result.
  workers_.split(runs.count(), runs.length(), [&](Range part) {
    uint32_t total = 0;
    const auto flush = [&](int64_t row) {
      std::atomic_ref(*args.out.row<uint32_t>(whole ? 0 : row)) += std::exchange(total, 0);
    };
    int64_t last_row = 0;
    runs.for_each(part, [&](int64_t row, Range cols) {
      if (row != last_row && !whole) flush(last_row);
      last_row = row;
      uint32_t sum = 0;
      for (const int32_t value : std::span(in.row<int32_t>(row) + cols.begin, cols.size())) sum += term(value);
      total += sum;
    });
    flush(last_row);
  });
}

}  // namespace weft::detail::cpu
