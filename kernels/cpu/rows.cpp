#include "weft/kernels/cpu/rows.h"

#include <cstring>

#include "weft/kernels/cpu/simd.h"

namespace weft::cpu {
namespace {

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

}  // namespace

const float* load(const View& view, int64_t row, Range cols, float* buffer) {
  if (view.dtype == DType::f32) return view.row<float>(row) + cols.begin;
  vectorized([&] {
    if (view.dtype == DType::bf16) {
      const BFloat16* const from = view.row<BFloat16>(row) + cols.begin;
      for_lanes(cols.size(), [&](int64_t i) { buffer[i] = to_float(from[i]); });
    } else {
      const int32_t* const from = view.row<int32_t>(row) + cols.begin;
      for_lanes(cols.size(), [&](int64_t i) { buffer[i] = static_cast<float>(from[i]); });
    }
  });
  return buffer;
}

void store(const View& view, int64_t row, Range cols, const float* values) {
  const View run = block_of(view, {row, row + 1}, cols);
  if (run.data != values) store(run, {const_cast<float*>(values), 1, cols.size(), cols.size()});
}

void store(const View& view, const View& values) {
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

}  // namespace weft::cpu
