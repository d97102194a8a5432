#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <cstring>

#include "weft/kernels/cpu/panels.h"
#include "weft/kernels/cpu/simd.h"
#include "weft/kernels/cpu/transpose.h"

namespace weft::detail::cpu {
namespace {

/// How far below the row that is being packed the source is fetched. The processor looks ahead only along a row.
constexpr int64_t kRowsAhead = 16;

/// Writes 16 steps of a panel from 16 lines that are `stride` bytes apart.
void transpose(const void* from, int64_t stride, std::byte* to) {
  const auto* const bytes = static_cast<const std::byte*>(from);
#ifdef __x86_64__
  if (isa() != Isa::baseline)
    return on_avx512([&] { transpose_square<uint32_t, kPanel, 16>(bytes, stride, to, kCacheLine); });
#endif
  on_baseline([&] { transpose_square<uint32_t, kPanel, 4>(bytes, stride, to, kCacheLine); });
}

/// Copies `source` to the corner of `to`, a larger matrix that is zeroed.
void copy_padded(const View& source, const View& to) {
  if (source.size() != to.size()) std::memset(to.data, 0, to.size() * size_of(to.dtype));
  if (source.dtype == DType::f32) return store(block_of(to, {0, source.rows}, {0, source.cols}), source);
  if (to.dtype == DType::f32) {
    load(source, to);
  } else {
    for (int64_t row = 0; row < source.rows; ++row) {
      std::memcpy(address_of(to, row, 0), address_of(source, row, 0), source.cols * size_of(to.dtype));
    }
  }
}

uint32_t float_bits(uint16_t bits) { return uint32_t{bits} << 16; }
uint32_t float_bits(float value) { return __builtin_bit_cast(uint32_t, value); }

template <class T>
void pack_floats(View source, Factor to) {
  for (int64_t row = 0; row < source.rows; ++row, to.data += kCacheLine) {
    const T* values = source.row<T>(row);
    auto* step = reinterpret_cast<uint32_t*>(to.data);
    int64_t rest = source.cols;
    for (; rest >= kPanel; rest -= kPanel, values += kPanel, step += to.panel_stride / kStepBytes) {
      __builtin_prefetch(values + kRowsAhead * source.stride);
      for_lanes(kPanel, [&](int64_t i) { step[i] = float_bits(values[i]); });
    }
    if (rest == 0) continue;
    std::fill_n(step, kPanel, 0);
    for (int64_t i = 0; i < rest; ++i) step[i] = float_bits(values[i]);
  }
}

#ifdef __x86_64__
/// The chosen ones of 16 elements from each of two rows, side by side as bf16.
[[WEFT_AVX512_BF16]] inline __m512i load_rows(const float* low, __mmask16 low_lanes, const float* high,
                                              __mmask16 high_lanes) {
  return (__m512i)_mm512_cvtne2ps_pbh(_mm512_maskz_loadu_ps(high_lanes, high), _mm512_maskz_loadu_ps(low_lanes, low));
}

[[WEFT_AVX512_BF16]] inline __m512i load_rows(const BFloat16* low, __mmask16 low_lanes, const BFloat16* high,
                                              __mmask16 high_lanes) {
  return __builtin_shufflevector(_mm256_maskz_loadu_epi16(low_lanes, low), _mm256_maskz_loadu_epi16(high_lanes, high),
                                 0, 1, 2, 3, 4, 5, 6, 7);
}

template <class T>
[[WEFT_AVX512_BF16]] void pack_pairs(View source, Factor to) {
  const __v32hi interleave{0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                           8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
  const int64_t panels = ceil_div(source.cols, kPanel);
  const auto last_lanes = static_cast<__mmask16>(0xffff >> (panels * kPanel - source.cols));
  for (int64_t row = 0; row < source.rows; row += 2, to.data += kCacheLine) {
    const T* const low = source.row<T>(row);
    const bool paired = row + 1 < source.rows;
    for (int64_t panel = 0; panel < panels; ++panel) {
      const __mmask16 lanes = panel + 1 < panels ? 0xffff : last_lanes;
      const T* const first = low + panel * kPanel;
      __builtin_prefetch(first + (kRowsAhead + panel % 2) * source.stride);
      const __m512i rows = load_rows(first, lanes, first + source.stride, paired ? lanes : 0);
      _mm512_store_si512(to.data + panel * to.panel_stride, _mm512_permutexvar_epi16((__m512i)interleave, rows));
    }
  }
}
#endif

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
  const bool f32 = source.dtype == DType::f32;
#ifdef __x86_64__
  if (to.dtype == DType::bf16) return f32 ? pack_pairs<float>(source, to) : pack_pairs<BFloat16>(source, to);
#endif
  vectorized([&] { f32 ? pack_floats<float>(source, to) : pack_floats<uint16_t>(source, to); });
}

}  // namespace weft::detail::cpu
