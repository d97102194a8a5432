#pragma once

#include "weft/kernels/cpu/rows.h"
#include "weft/kernels/cpu/workers.h"

namespace weft::detail::cpu {

/// A matrix cut into runs, numbered row by row, so that one long row shares out as well as many short ones.
class Runs {
 public:
  explicit Runs(const View& view) : cols_(view.cols), per_row_(ceil_div(cols_, kRun)), count_(view.rows * per_row_) {}

  int64_t count() const { return count_; }
  int64_t length() const { return std::min(cols_, kRun); }

  /// Calls body(row, cols) for each of `runs`.
  template <class Body>
  void for_each(Range runs, const Body& body) const {
    if (runs.size() == 0) return;
    int64_t row = runs.begin / per_row_;
    int64_t col = runs.begin % per_row_ * kRun;
    for (int64_t run = runs.begin; run < runs.end; ++run) {
      body(row, Range{col, std::min(cols_, col + kRun)});
      col += kRun;
      if (col >= cols_) {
        col = 0;
        ++row;
      }
    }
  }

 private:
  int64_t cols_;
  int64_t per_row_;
  int64_t count_;
};

/// The same elements as one row, if they are contiguous.
inline View flattened(View view) {
  if (view.stride != view.cols) return view;
  return {view.data, 1, view.size(), view.size(), view.dtype, view.accumulate};
}

}  // namespace weft::detail::cpu
