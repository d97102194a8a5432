#include <cstring>
#include <utility>

#include "weft/kernels/cpu/panels.h"
#include "weft/kernels/cpu/simd.h"

namespace weft::cpu {
namespace {

template <int kLanes>
struct StepVector {
  using Type [[gnu::vector_size(kLanes * kStepBytes)]] = uint32_t;
};

/// Interleaves row i with row i + n/2, for each i. Doing so log2(n) times transposes n rows.
template <class Vector, size_t... Lane>
void interleave_halves(Vector* rows, std::index_sequence<Lane...> /*lanes*/) {
  constexpr size_t kLanes = sizeof...(Lane);
  Vector result[kLanes];
#pragma GCC unroll 8
  for (size_t i = 0; i < kLanes / 2; ++i) {
    const Vector& a = rows[i];
    const Vector& b = rows[i + kLanes / 2];
    result[2 * i] = __builtin_shufflevector(a, b, (Lane / 2 + Lane % 2 * kLanes)...);
    result[2 * i + 1] = __builtin_shufflevector(a, b, (kLanes / 2 + Lane / 2 + Lane % 2 * kLanes)...);
  }
#pragma GCC unroll 16
  for (size_t i = 0; i < kLanes; ++i) rows[i] = result[i];
}

/// Writes 16 steps of a panel from 16 lines that are `stride` bytes apart.
template <int kLanes>
void transpose_square(const std::byte* from, int64_t stride, std::byte* to) {
  for (int64_t line = 0; line < kPanel; line += kLanes) {
    for (int64_t step = 0; step < kPanel; step += kLanes) {
      typename StepVector<kLanes>::Type rows[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i)
        std::memcpy(&rows[i], from + (line + i) * stride + step * kStepBytes, sizeof rows[i]);
#pragma GCC unroll 4
      for (int width = 1; width < kLanes; width *= 2) interleave_halves(rows, std::make_index_sequence<kLanes>{});
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i)
        std::memcpy(to + (step + i) * kCacheLine + line * kStepBytes, &rows[i], sizeof rows[i]);
    }
  }
}

void transpose(const void* from, int64_t stride, std::byte* to) {
  const auto* const bytes = static_cast<const std::byte*>(from);
#ifdef __x86_64__
  if (isa() != Isa::baseline) return on_avx512([&] { transpose_square<16>(bytes, stride, to); });
#endif
  on_baseline([&] { transpose_square<4>(bytes, stride, to); });
}

/// Copies `source` to the corner of `to`, a larger matrix that is zeroed.
void copy_padded(const View& source, const View& to) {
  if (source.size() != to.size()) std::memset(to.data, 0, to.size() * size_of(to.dtype));
  if (source.dtype == DType::f32) return store(block_of(to, {0, source.rows}, {0, source.cols}), source);
  for (int64_t row = 0; row < source.rows; ++row) {
    if (to.dtype == DType::f32) {
      load(source, row, {0, source.cols}, to.row<float>(row));
    } else {
      std::memcpy(address_of(to, row, 0), address_of(source, row, 0), source.cols * size_of(to.dtype));
    }
  }
}

uint32_t half_step(uint16_t bits) { return bits; }
uint32_t half_step(float value) { return to_bfloat16(value).bits; }
uint32_t whole_step(uint16_t bits) { return uint32_t{bits} << 16; }
uint32_t whole_step(float value) { return __builtin_bit_cast(uint32_t, value); }

/// Writes step(line) to one step of each of `lines`.
template <class Step>
void write_step(Factor to, int64_t lines, const Step& step) {
  int64_t first = 0;
  auto* panel = reinterpret_cast<uint32_t*>(to.data);
  for (; first + kPanel <= lines; first += kPanel, panel += to.panel_stride / kStepBytes) {
#pragma omp simd
    for (int64_t i = 0; i < kPanel; ++i) panel[i] = step(first + i);
  }
  if (first == lines) return;
  std::fill_n(panel, kPanel, 0);
  for (int64_t line = first; line < lines; ++line) panel[line - first] = step(line);
}

template <class T>
void pack_columns_of(View source, Factor to) {
  const int64_t rows_per_step = kStepBytes / size_of(to.dtype);
  for (int64_t row = 0; row < source.rows; row += rows_per_step, to.data += kCacheLine) {
    const T* const low = source.row<T>(row);
    if (rows_per_step == 1) {
      write_step(to, source.cols, [&](int64_t i) { return whole_step(low[i]); });
    } else if (row + 1 == source.rows) {
      write_step(to, source.cols, [&](int64_t i) { return half_step(low[i]); });
    } else {
      const T* const high = source.row<T>(row + 1);
      write_step(to, source.cols, [&](int64_t i) { return half_step(low[i]) | half_step(high[i]) << 16; });
    }
  }
}

}  // namespace

void pack_rows(const View& source, const Factor& to) {
  const int64_t square_depth = kCacheLine / size_of(to.dtype);
  for_pieces({0, source.rows}, kPanel, [&](Range lines) {
    for_pieces({0, source.cols}, square_depth, [&](Range depth) {
      const View square = block_of(source, lines, depth);
      std::byte* const steps = to.after_depth(depth.begin).address(lines.begin);
      if (source.dtype == to.dtype && square.size() == kPanel * square_depth) {
        return transpose(square.data, square.stride * size_of(square.dtype), steps);
      }
      alignas(kCacheLine) std::byte padded[kPanel * kCacheLine];
      copy_padded(square, {padded, kPanel, square_depth, square_depth, to.dtype});
      if (depth.size() == square_depth) return transpose(padded, kCacheLine, steps);
      alignas(kCacheLine) std::byte transposed[kPanel * kCacheLine];
      transpose(padded, kCacheLine, transposed);
      std::memcpy(steps, transposed, steps_in(depth.size(), to.dtype) * kCacheLine);
    });
  });
}

void pack_columns(const View& source, const Factor& to) {
  vectorized(
      [&] { source.dtype == DType::f32 ? pack_columns_of<float>(source, to) : pack_columns_of<uint16_t>(source, to); });
}

}  // namespace weft::cpu
