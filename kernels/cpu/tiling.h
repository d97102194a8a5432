#pragma once

#include "weft/kernels/cpu/panels.h"

namespace weft::detail::cpu {

/// The output of a GEMM, cut into a tile for each task. Cuts fall between panels.
class Tiling {
 public:
  /// Of the tilings with tiles no larger than `most_rows` by `most_cols`, the one that `threads` finish soonest.
  Tiling(const View& out, int64_t depth, int64_t most_rows, int64_t most_cols, int64_t threads)
      : rows_(out.rows),
        cols_(out.cols),
        row_parts_(ceil_div(rows_, most_rows)),
        col_parts_(ceil_div(cols_, most_cols)) {
    constexpr int64_t kLeastProducts = 1 << 19;  // Any fewer take less time than handing them to another thread.
    threads = std::clamp<int64_t>(out.size() * depth / kLeastProducts, 1, threads);
    const Tiling coarsest = *this;
    for (Tiling other = coarsest; other.col_parts_ < coarsest.col_parts_ + threads; ++other.col_parts_) {
      // As many rows of tiles as fill the threads' last round.
      other.row_parts_ = round_up(coarsest.row_parts_ * other.col_parts_, threads) / other.col_parts_;
      if (other.time(threads) < time(threads)) *this = other;
    }
  }

  int64_t tasks() const { return row_parts_ * col_parts_; }
  /// Either may be empty.
  Range rows(int64_t task) const { return part_of(rows_, task / col_parts_, row_parts_, kPanel); }
  Range cols(int64_t task) const { return part_of(cols_, task % col_parts_, col_parts_, kPanel); }
  int64_t tallest() const { return round_up(ceil_div(rows_, row_parts_), kPanel); }
  int64_t widest() const { return round_up(ceil_div(cols_, col_parts_), kPanel); }

 private:
  /// Packing a column costs about as much as 32 more rows would, and fetching a row as 16 more columns.
  int64_t time(int64_t threads) const { return ceil_div(tasks(), threads) * (tallest() + 32) * (widest() + 16); }

  int64_t rows_;
  int64_t cols_;
  int64_t row_parts_;
  int64_t col_parts_;
};

}  // namespace weft::detail::cpu
