#pragma once

#include <algorithm>
#include <cmath>

#include "weft/runtime/shape.h"
#include "weft/runtime/view.h"

// Kernels compute on runs of floats that stay in the L1 cache. These functions move such runs in and out of Views,
// so that no kernel is compiled once for each type.

namespace weft::detail::cpu {

inline constexpr int64_t kCacheLine = 64;

/// The length of a run, for kernels that may cut a row anywhere.
inline constexpr int64_t kRun = 512;

struct alignas(kCacheLine) RunBuffer {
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

/// The same for all of a view, with a `buffer` at least as large.
[[gnu::noinline]] View load(const View& view, const View& buffer);

/// Where to compute values for `store`: in place if that leaves it nothing to do, else in `buffer`.
inline float* destination(const View& view, int64_t row, Range cols, float* buffer) {
  return view.dtype == DType::f32 && !view.accumulate ? view.row<float>(row) + cols.begin : buffer;
}

/// Writes `values` to part of a row, or adds them if the view accumulates.
[[gnu::noinline]] void store(const View& view, int64_t row, Range cols, const float* values);

/// Stores as much of the f32 matrix `values` as `view` has room for.
[[gnu::noinline]] void store(const View& view, const View& values);

/// Starts to fetch part of a row into the L2 cache. The processor does so itself along one row, but not across rows.
inline void prefetch(const View& view, int64_t row, Range cols) {
  const std::byte* const end = address_of(view, row, cols.end);
  for (const std::byte* line = address_of(view, row, cols.begin); line < end; line += kCacheLine)
    __builtin_prefetch(line, 0, 2);
}

void set_to_zero(const View& view);

/// Calls body(i) for each i below `count`, several at once. No call may touch what another writes.
template <class Body>
void for_lanes(int64_t count, const Body& body) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) body(i);
}

/// Combines `identity` with term(i) for each i below `count`, in an order that depends only on the count.
template <class Combine, class Term>
float reduce(int64_t count, float identity, const Combine& combine, const Term& term) {
  constexpr int64_t kLanes = 16;
  alignas(kCacheLine) float lanes[kLanes];
  std::fill_n(lanes, kLanes, identity);
  int64_t done = 0;
  for (; done + kLanes <= count; done += kLanes) {
    for_lanes(kLanes, [&](int64_t i) { lanes[i] = combine(lanes[i], term(done + i)); });
  }
  for_lanes(
      4, [&](int64_t i) { lanes[i] = combine(combine(lanes[i], lanes[i + 4]), combine(lanes[i + 8], lanes[i + 12])); });
  float result = combine(combine(lanes[0], lanes[1]), combine(lanes[2], lanes[3]));
  for (; done < count; ++done) result = combine(result, term(done));
  return result;
}

inline float larger(float a, float b) { return a > b ? a : b; }

template <class Term>
float sum_of(int64_t count, const Term& term) {
  return reduce(count, 0, [](float a, float b) { return a + b; }, term);
}

template <class Term>
float largest_of(int64_t count, const Term& term) {
  return reduce(count, -INFINITY, [](float a, float b) { return larger(a, b); }, term);
}

}  // namespace weft::detail::cpu
