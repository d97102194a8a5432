#pragma once

#include <array>

#include "weft/kernels/cpu/panels.h"

namespace weft::detail::cpu {

/// The addresses of cache lines to fetch during a call of `multiply`. What does not fit is left out.
class Lookahead {
 public:
  /// Adds part `index` of `count` of a matrix's rows.
  void add(const View& view, int64_t index = 0, int64_t count = 1) {
    const int64_t share = ceil_div(view.rows, count);
    const int64_t rows = std::min(share, view.rows - index * share);
    if (rows <= 0) return;
    const int64_t stride = view.stride * size_of(view.dtype);
    const std::byte* row = address_of(view, index * share, 0);
    const bool aligned = (reinterpret_cast<uintptr_t>(row) | stride) % kCacheLine == 0;
    const int64_t per_row = ceil_div(view.cols * size_of(view.dtype), kCacheLine) + (aligned ? 0 : 1);
    const void** const to = lines_.data() + size_;
    if (size_ + rows * per_row > std::ssize(lines_)) return;
    size_ += rows * per_row;
    if (per_row < rows) {
      for (int64_t line = 0; line < per_row; ++line) {
        for_lanes(rows, [&](int64_t i) { to[line * rows + i] = row + line * kCacheLine + i * stride; });
      }
    } else {
      for (int64_t i = 0; i < rows; ++i) {
        for_lanes(per_row, [&](int64_t line) { to[i * per_row + line] = row + line * kCacheLine + i * stride; });
      }
    }
  }

  /// Adds a matrix that is going to be written. Call it before `add`.
  void add_output(const View& view) {
    add(view);
    outputs_ = size_;
  }

  Addresses lines() const { return {lines_.data(), lines_.data() + outputs_, lines_.data() + size_}; }

 private:
  std::array<const void*, 2048> lines_;
  int64_t size_ = 0;
  int64_t outputs_ = 0;
};

}  // namespace weft::detail::cpu
