#include "weft/kernels/cpu/int8_codes.h"

#include <cstring>

#include "weft/kernels/cpu/cpu_kernels.h"
#include "weft/kernels/cpu/hadamard.h"
#include "weft/kernels/cpu/simd.h"
#include "weft/runtime/error.h"

namespace weft::detail::cpu {
namespace {

constexpr float kLargestCode = 127;
constexpr int64_t kColumnsAtOnce = 4 * kPanel;  ///< A cache line of codes.

// Magnitudes are compared by their bits. That puts NaN above all else, so it reaches the scale and the result.

uint32_t magnitude_bits(float value) { return __builtin_bit_cast(uint32_t, value) & 0x7fffffffU; }

/// A line that is too small for its scale to have an inverse becomes zeros.
float inverse_scale(float largest) { return largest > 1e-30F ? kLargestCode / largest : 0; }

/// The low byte of the result is the code. Floats near 1.5 * 2^23 are whole numbers, so adding that rounds.
uint32_t code_bits(float value, float inverse, float origin) {
  return __builtin_bit_cast(uint32_t, std::fma(value, inverse, origin));
}

float origin_of(Side side) { return side == Side::left ? 0x1.8p23F + kCodeOffset : 0x1.8p23F; }

/// Returns the row's scale.
template <class Value>
float write_row(int64_t count, Side side, std::byte* codes, const Value& value) {
  uint32_t largest_bits = 0;
  for (int64_t i = 0; i < count; ++i) largest_bits = std::max(largest_bits, magnitude_bits(value(i)));
  const auto largest = __builtin_bit_cast(float, largest_bits);
  const float inverse = inverse_scale(largest), origin = origin_of(side);
  auto* const bytes = reinterpret_cast<uint8_t*>(codes);
  for_lanes(count, [=](int64_t i) { bytes[i] = static_cast<uint8_t>(code_bits(value(i), inverse, origin)); });
  return largest / kLargestCode;
}

/// Calls body(col, count) for pieces of the columns. Only the last one's count is not a constant.
template <class Body>
void for_column_pieces(int64_t cols, const Body& body) {
  int64_t col = 0;
  for (; col + kColumnsAtOnce <= cols; col += kColumnsAtOnce) body(col, kColumnsAtOnce);
  if (col < cols) body(col, cols - col);
}

/// Each has a code in its low byte.
uint32_t step_of(uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  return (a & 0xff) | (b & 0xff) << 8 | (c & 0xff) << 16 | d << 24;
}

/// Writes step(i) for a piece of the columns, as their step number `index`.
template <class Step>
void write_steps(const Factor& to, int64_t index, int64_t col, int64_t count, const Step& step) {
  alignas(kCacheLine) uint32_t steps[kColumnsAtOnce];
  for_lanes(count, [&](int64_t i) { steps[i] = step(i); });
  std::fill(steps + count, std::end(steps), 0);
  for (int64_t i = 0; i < count; i += kPanel)
    std::memcpy(to.data + index * kCacheLine + (col + i) / kPanel * to.panel_stride, steps + i, kCacheLine);
}

/// Multiplies four values by a Hadamard matrix. The last one's sign is turned, so that equal values don't all go to one
/// result. It calls `use` with the results.
template <class Use>
auto mix_four(float a, float b, float c, float d, const Use& use) {
  return use((a + b) + (c - d), (a - b) + (c + d), (a + b) - (c - d), (a - b) - (c + d));
}

/// A piece of kHadamardSize rows, which are mixed in two rounds of `mix_four`. Rows past the matrix's end are zeros.
/// The piece below is fetched meanwhile.
class MixedRows {
 public:
  MixedRows(const View& source, int64_t top, int64_t col, int64_t count) {
    static constexpr uint16_t kZeros[kColumnsAtOnce] = {};
    const auto bits = [&](int64_t row) {
      return top + row < source.rows ? source.row<uint16_t>(top + row) + col : kZeros;
    };
    for (int64_t row = 0; row < kHadamardSize; row += 4) {
      for (int64_t ahead = row + kHadamardSize; ahead < row + kHadamardSize + 4; ++ahead) {
        __builtin_prefetch(bits(ahead), 0, 2);
        __builtin_prefetch(bits(ahead) + count / 2, 0, 2);
      }
      const uint16_t *const a = bits(row), *const b = bits(row + 1), *const c = bits(row + 2), *const d = bits(row + 3);
      for_lanes(count, [&](int64_t i) {
        mix_four(to_float({a[i]}), to_float({b[i]}), to_float({c[i]}), to_float({d[i]}),
                 [&](float w, float x, float y, float z) {
                   half_mixed_[row][i] = w;
                   half_mixed_[row + 1][i] = x;
                   half_mixed_[row + 2][i] = y;
                   half_mixed_[row + 3][i] = z;
                 });
      });
    }
  }

  static constexpr int64_t kSteps = kHadamardSize / kCodesInStep;

  /// Calls `use` with the four values of column `i` that make up one of its kSteps.
  template <class Use>
  uint32_t with_step(int64_t step, int64_t i, const Use& use) const {
    return mix_four(half_mixed_[step][i], half_mixed_[step + 4][i], half_mixed_[step + 8][i], half_mixed_[step + 12][i],
                    use);
  }

 private:
  alignas(kCacheLine) float half_mixed_[kHadamardSize][kColumnsAtOnce];
};

uint32_t larger_bits(uint32_t a, uint32_t b) { return a > b ? a : b; }

/// Writes the largest magnitude in each column, once its rows are mixed.
void find_largest_mixed(const View& source, float* largest) {
  std::fill_n(largest, source.cols, 0.0F);
  for (int64_t top = 0; top < source.rows; top += kHadamardSize) {
    for_column_pieces(source.cols, [&](int64_t col, int64_t count) {
      const MixedRows mixed(source, top, col, count);
      for (int64_t step = 0; step < MixedRows::kSteps; ++step) {
        for_lanes(count, [&](int64_t i) {
          const uint32_t own = mixed.with_step(step, i, [](float a, float b, float c, float d) {
            return larger_bits(larger_bits(magnitude_bits(a), magnitude_bits(b)),
                               larger_bits(magnitude_bits(c), magnitude_bits(d)));
          });
          largest[col + i] =
              __builtin_bit_cast(float, larger_bits(own, __builtin_bit_cast(uint32_t, largest[col + i])));
        });
      }
    });
  }
}

}  // namespace

void check_has_vnni() {
  check(has_vnni(),
        "int8 products need a CPU with AVX-512 VNNI or AVX-VNNI, and this one has neither, or WEFT_MAX_ISA hides "
        "them. Train without --gemm-dtype or set_gemm_dtype.");
}

void quantize_weighted_rows(const View& source, const float* weights, std::byte* codes, int64_t stride, float* scales) {
  vectorized([=] {
    for (int64_t row = 0; row < source.rows; ++row) {
      const uint16_t* const bits = source.row<uint16_t>(row);
      scales[row] = write_row(source.cols, Side::left, codes + row * stride,
                              [=](int64_t i) { return to_float({bits[i]}) * weights[i]; });
    }
  });
}

void quantize_mixed_rows(const View& source, Side side, std::byte* codes, int64_t stride, float* scales,
                         float* temporary) {
  const int64_t padded = round_up(source.cols, kHadamardSize);
  vectorized([=] {
    for (int64_t row = 0; row < source.rows; ++row) {
      const uint16_t* const bits = source.row<uint16_t>(row);
      for_lanes(source.cols, [=](int64_t i) { temporary[i] = to_float({bits[i]}); });
      std::fill(temporary + source.cols, temporary + padded, 0.0F);
      hadamard(temporary, padded);
      scales[row] = write_row(padded, side, codes + row * stride, [=](int64_t i) { return temporary[i]; });
    }
  });
}

void quantize_columns(const View& source, Side side, const Factor& to, float* scales, float* inverses) {
  const float origin = origin_of(side), share = side == Side::right ? 1.0F / kHadamardSize : 1.0F;
  vectorized([=] {
    find_largest_mixed(source, scales);
    for_lanes(source.cols, [=](int64_t i) {
      inverses[i] = inverse_scale(scales[i]);
      scales[i] = scales[i] / kLargestCode * share;
    });
    for (int64_t top = 0; top < source.rows; top += kHadamardSize) {
      for_column_pieces(source.cols, [&](int64_t col, int64_t count) {
        const MixedRows mixed(source, top, col, count);
        for (int64_t step = 0; step < MixedRows::kSteps; ++step) {
          write_steps(to, top / kCodesInStep + step, col, count, [&](int64_t i) {
            return mixed.with_step(step, i, [origin, inverse = inverses[col + i]](auto... values) {
              return step_of(code_bits(values, inverse, origin)...);
            });
          });
        }
      });
    }
  });
}

void pack_code_columns(const std::byte* codes, int64_t rows, int64_t cols, int64_t stride, const Factor& to) {
  vectorized([=] {
    for (int64_t row = 0; row < rows; row += kCodesInStep) {
      const int64_t last = std::min(kCodesInStep, rows - row) - 1;
      const auto* const a = reinterpret_cast<const uint8_t*>(codes + row * stride);
      const uint8_t *const b = a + std::min<int64_t>(1, last) * stride, *const c =
                                                                            a + std::min<int64_t>(2, last) * stride;
      const uint8_t* const d = a + last * stride;
      const uint32_t present = ~0U >> 8 * (kCodesInStep - 1 - last);
      for_column_pieces(cols, [&](int64_t col, int64_t count) {
        write_steps(to, row / kCodesInStep, col, count,
                    [&](int64_t i) { return step_of(a[col + i], b[col + i], c[col + i], d[col + i]) & present; });
      });
    }
  });
}

void CpuKernels::check_can_quantize() const { check_has_vnni(); }

void CpuKernels::quantize(const UnaryOperands<>& args) {
  check_has_vnni();
  const View &in = args.in, &out = args.out;
  const int64_t tasks = workers_.tasks_for(in.rows, in.size()), padded = round_up(in.cols, kHadamardSize);
  workers_.run(
      tasks, [&](Scratch& scratch) { return scratch.take<float>(padded); },
      [&](int64_t task, float* temporary) {
        for_pieces(part_of(in.rows, task, tasks), 1, [&](Range row) {
          std::byte* const codes = address_of(out, row.begin, 0);
          std::fill(codes + padded, address_of(out, row.begin, out.cols), std::byte{0});
          float& scale = scale_of_row(out, row.begin);
          quantize_mixed_rows(rows_of(in, row), Side::right, codes, 0, &scale, temporary);
          scale /= kHadamardSize;  // Whatever reads the codes applies `hadamard` a second time.
        });
      });
}

void CpuKernels::dequantize(const UnaryOperands<>& args) {
  const View &in = args.in, &out = args.out;
  workers_.split(out.rows, out.cols, [&](Range rows) {
    RunBuffer buffer;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const auto* const codes = reinterpret_cast<const int8_t*>(address_of(in, row, 0));
      const float scale = scale_of_row(in, row);
      for_pieces({0, out.cols}, kRun, [&](Range cols) {
        const int64_t padded = round_up(cols.size(), kHadamardSize);
        for_lanes(padded, [&](int64_t i) { buffer.values[i] = static_cast<float>(codes[cols.begin + i]) * scale; });
        hadamard(buffer.values, padded);
        store(out, row, cols, buffer.values);
      });
    }
  });
}

}  // namespace weft::detail::cpu
