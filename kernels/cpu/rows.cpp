#include "weft/kernels/cpu/rows.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <cstring>

#include "weft/kernels/cpu/simd.h"

namespace weft::detail::cpu {
namespace {

void widen(const void* from, DType dtype, int64_t count, float* to) {
  switch (dtype) {
    case DType::f32: std::memcpy(to, from, count * sizeof(float)); return;
    case DType::bf16:
      return for_lanes(count, [&](int64_t i) { to[i] = to_float({static_cast<const uint16_t*>(from)[i]}); });
    case DType::i32:
      return for_lanes(count, [&](int64_t i) { to[i] = static_cast<float>(static_cast<const int32_t*>(from)[i]); });
  }
}

template <class T, class Widen, class Narrow>
void store_as(const View& view, const View& values, Widen widen, Narrow narrow) {
  for (int64_t row = 0; row < view.rows; ++row) {
    T* const to = view.row<T>(row);
    const float* const from = values.row<float>(row);
    if (view.accumulate) {
      for_lanes(view.cols, [&](int64_t i) { to[i] = narrow(widen(to[i]) + from[i]); });
    } else {
      for_lanes(view.cols, [&](int64_t i) { to[i] = narrow(from[i]); });
    }
  }
}

#ifdef __x86_64__
/// Rounds the chosen ones of 16 values as to_bfloat16 does, but in one instruction.
[[WEFT_AVX512_BF16]] inline void store_lanes(BFloat16* to, const float* from, __mmask16 lanes, bool accumulate) {
  __m512 sum = _mm512_maskz_loadu_ps(lanes, from);
  if (accumulate)
    sum += (__m512)((__v16su)_mm512_maskz_cvtepu16_epi32(lanes, _mm256_maskz_loadu_epi16(lanes, to)) << 16);
  _mm256_mask_storeu_epi16(to, lanes, (__m256i)_mm512_cvtneps_pbh(sum));
}

[[WEFT_AVX512_BF16]] void store_bf16_natively(const View& destination, const View& source) {
  const View view = destination, values = source;
  const int64_t whole = view.cols / 16 * 16;
  const auto rest = static_cast<__mmask16>((1U << view.cols % 16) - 1);
  for (int64_t row = 0; row < view.rows; ++row) {
    auto* const to = view.row<BFloat16>(row);
    const float* const from = values.row<float>(row);
    for (int64_t i = 0; i < whole; i += 16) store_lanes(to + i, from + i, 0xffff, view.accumulate);
    if (rest != 0) store_lanes(to + whole, from + whole, rest, view.accumulate);
  }
}
#endif

}  // namespace

const float* load(const View& view, int64_t row, Range cols, float* buffer) {
  if (view.dtype == DType::f32) return view.row<float>(row) + cols.begin;
  vectorized(
      [=, from = address_of(view, row, cols.begin), dtype = view.dtype] { widen(from, dtype, cols.size(), buffer); });
  return buffer;
}

View load(const View& view, const View& buffer) {
  if (view.dtype == DType::f32) return view;
  vectorized([=] {
    for (int64_t row = 0; row < view.rows; ++row)
      widen(address_of(view, row, 0), view.dtype, view.cols, buffer.row<float>(row));
  });
  return block_of(buffer, {0, view.rows}, {0, view.cols});
}

void store(const View& view, int64_t row, Range cols, const float* values) {
  const View run = block_of(view, {row, row + 1}, cols);
  if (run.data != values) store(run, {const_cast<float*>(values), 1, cols.size(), cols.size()});
}

void store(const View& view, const View& values) {
#ifdef __x86_64__
  if (view.dtype == DType::bf16 && isa() == Isa::avx512_bf16) return store_bf16_natively(view, values);
#endif
  vectorized([&] {
    const auto widen = [](auto value) { return static_cast<float>(value); };
    switch (view.dtype) {
      case DType::f32: return store_as<float>(view, values, widen, widen);
      case DType::i32: return store_as<int32_t>(view, values, widen, [](float x) { return static_cast<int32_t>(x); });
      case DType::bf16:
        return store_as<uint16_t>(
            view, values, [](uint16_t bits) { return to_float({bits}); }, [](float x) { return to_bfloat16(x).bits; });
    }
  });
}

void set_to_zero(const View& view) {
  for (int64_t row = 0; row < view.rows; ++row)
    std::memset(address_of(view, row, 0), 0, view.cols * size_of(view.dtype));
}

}  // namespace weft::detail::cpu
