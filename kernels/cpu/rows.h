#pragma once

#include "weft/runtime/shape.h"
#include "weft/runtime/view.h"

// Kernels compute on runs of floats that stay in the L1 cache. These functions move such runs in and out of Views,
// so that no kernel is compiled once for each type.

namespace weft::cpu {

/// The length of a run, for kernels that may cut a row anywhere.
inline constexpr int64_t kRun = 512;

struct alignas(64) RunBuffer {
  float values[kRun];
};

inline std::byte* address_of(const View& view, int64_t row, int64_t col) {
  return static_cast<std::byte*>(view.data) + (row * view.stride + col) * size_of(view.dtype);
}

inline View block_of(View view, Range rows, Range cols) {
  return {address_of(view, rows.begin, cols.begin), rows.size(), cols.size(), view.stride, view.dtype, view.accumulate};
}

inline View rows_of(View view, Range rows) { return block_of(view, rows, {0, view.cols}); }
inline View columns_of(View view, Range cols) { return block_of(view, {0, view.rows}, cols); }

inline View accumulating(View view, bool accumulate = true) {
  view.accumulate = accumulate;
  return view;
}

/// Part of a row as floats: the view's own memory if it is f32, else `buffer`.
[[gnu::noinline]] const float* load(const View& view, int64_t row, Range cols, float* buffer);

/// Where to compute values for `store`: in place if that leaves it nothing to do, else in `buffer`.
inline float* destination(const View& view, int64_t row, Range cols, float* buffer) {
  return view.dtype == DType::f32 && !view.accumulate ? view.row<float>(row) + cols.begin : buffer;
}

/// Writes `values` to part of a row, or adds them if the view accumulates.
[[gnu::noinline]] void store(const View& view, int64_t row, Range cols, const float* values);

/// Stores as much of the f32 matrix `values` as `view` has room for.
[[gnu::noinline]] void store(const View& view, const View& values);

void set_to_zero(const View& view);

/// The sum of term(i) for i below `count`, in an order that depends only on the count and the vector width.
template <class Term>
float sum_of(int64_t count, const Term& term) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < count; ++i) sum += term(i);
  return sum;
}

/// Calls body(i) for each i below `count`. No call may touch what another writes.
template <class Body>
void for_lanes(int64_t count, const Body& body) {
#pragma GCC ivdep
  for (int64_t i = 0; i < count; ++i) body(i);
}

}  // namespace weft::cpu
