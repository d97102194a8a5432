#pragma once

#include "weft/kernels/cpu/rows.h"
#include "weft/kernels/cpu/workers.h"

// Products of matrices that fit in the caches, on one thread: what GEMM and attention are made of.
//
// A factor has *lines* (the rows of a left factor, the columns of a right one) and *depth*, which the product sums
// over. A line is a sequence of 32-bit *steps*: floats, or pairs of bf16 where the CPU can multiply those.
// A factor of type i32 has four bytes in each, which are unsigned on the left and signed on the right.
// Packed, lines lie in *panels* of 16, step by step, so that one step of a panel is one cache line.

namespace weft::detail::cpu {

inline constexpr int64_t kPanel = 16;
inline constexpr int64_t kStrip = 8;  ///< Lines of a left factor that are multiplied at once.
inline constexpr int64_t kStepBytes = 4;

/// The type in which this CPU multiplies operands of `dtype`.
DType factor_type(DType dtype);

/// How many lines of a left factor `multiply` needs in one call to be at its fastest: a strip, or on AVX2 a panel.
int64_t lines_at_once();

/// A list of cache lines to fetch. Those before `inputs` are going to be written, so other cores must give them up.
struct Addresses {
  const void* const* next = nullptr;
  const void* const* inputs = nullptr;
  const void* const* end = nullptr;

  void fetch_one() {
    if (next == end) return;
    next < inputs ? __builtin_prefetch(*next, 1, 2) : __builtin_prefetch(*next, 0, 2);
    ++next;
  }
};

inline int64_t steps_in(int64_t depth, DType dtype) { return ceil_div(depth * size_of(dtype), kStepBytes); }

struct Factor {
  /// Room for a packed factor.
  static Factor packed(Scratch& scratch, int64_t lines, int64_t depth, DType dtype) {
    // An odd number of cache lines spreads the panels over the sets of the cache.
    const int64_t panel_bytes = (steps_in(depth, dtype) | 1) * kCacheLine;
    return {scratch.take<std::byte>(ceil_div(lines, kPanel) * panel_bytes), kStepBytes, kCacheLine, panel_bytes, dtype};
  }

  /// A matrix's rows where they lie, as a left factor. It must have whole strips and whole steps.
  static Factor in_place(const View& view) {
    const int64_t row_bytes = view.stride * size_of(view.dtype);
    return {static_cast<std::byte*>(view.data), row_bytes, kStepBytes, kPanel * row_bytes, view.dtype};
  }

  std::byte* address(int64_t line) const { return data + line / kPanel * panel_stride + line % kPanel * line_stride; }

  /// What follows the first `lines`, which are whole panels unless no more than a strip is then used.
  Factor after_lines(int64_t lines) const { return {address(lines), line_stride, step_stride, panel_stride, dtype}; }
  /// What follows the first `depth`, which is whole steps.
  Factor after_depth(int64_t depth) const {
    return {data + steps_in(depth, dtype) * step_stride, line_stride, step_stride, panel_stride, dtype};
  }

  std::byte* data;
  int64_t line_stride;  ///< In bytes, like the others.
  int64_t step_stride;
  int64_t panel_stride;
  DType dtype;
};

/// Packs a matrix of either float type whose rows are the lines. The last panel and step are padded with zeros.
void pack_rows(const View& source, const Factor& to);
/// The same for a matrix whose columns are the lines.
void pack_columns(const View& source, const Factor& to);

/// out (+) = left rightᵀ over `depth`. `right` is packed. `out` is f32 or of the factors' type, and is written in
/// whole strips and panels, so it must have room for them. Meanwhile it brings `upcoming` into the L2 cache. The sums
/// of bytes are i32.
void multiply(const Factor& left, const Factor& right, int64_t depth, const View& out, Addresses upcoming = {});

}  // namespace weft::detail::cpu
