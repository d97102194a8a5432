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

uint16_t magnitude_bits(uint16_t bits) { return bits & 0x7fffU; }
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

/// Fills the steps of `to` from the rows of a matrix, four at a time. code(row, col) has a code in its low byte.
template <class T, class Code>
void pack_steps(const T* first, int64_t rows, int64_t cols, int64_t stride, Factor to, const Code& code) {
  for (int64_t row = 0; row < rows; row += kCodesInStep, to.data += kCacheLine) {
    const int64_t last = std::min(kCodesInStep, rows - row) - 1;
    const T *const a = first + row * stride, *const b = a + std::min<int64_t>(1, last) * stride;
    const T *const c = a + std::min<int64_t>(2, last) * stride, *const d = a + last * stride;
    const uint32_t present = ~0U >> 8 * (kCodesInStep - 1 - last);
    const auto pack = [&](int64_t col, int64_t count) {
      alignas(kCacheLine) uint32_t steps[kColumnsAtOnce];
      for_lanes(count, [&](int64_t i) {
        const int64_t at = col + i;
        steps[i] = ((code(a, at) & 0xff) | (code(b, at) & 0xff) << 8 | (code(c, at) & 0xff) << 16 | code(d, at) << 24) &
                   present;
      });
      std::fill(steps + count, std::end(steps), 0);
      for (int64_t i = 0; i < count; i += kPanel)
        std::memcpy(to.data + (col + i) / kPanel * to.panel_stride, steps + i, kCacheLine);
    };
    int64_t col = 0;
    for (; col + kColumnsAtOnce <= cols; col += kColumnsAtOnce) pack(col, kColumnsAtOnce);
    if (col < cols) pack(col, cols - col);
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
  vectorized([=] {
    constexpr int64_t kRowsAhead = 8, kMostColumns = 2048;
    for_pieces({0, source.cols}, kMostColumns, [&](Range cols) {
      alignas(kCacheLine) uint16_t largest[kMostColumns];
      std::fill_n(largest, cols.size(), 0);
      for (int64_t row = 0; row < source.rows; ++row) {
        if (row + kRowsAhead < source.rows) prefetch(source, row + kRowsAhead, cols);
        const uint16_t* const bits = source.row<uint16_t>(row) + cols.begin;
        for_lanes(cols.size(), [&](int64_t i) {
          const uint16_t own = magnitude_bits(bits[i]), so_far = largest[i];
          largest[i] = own > so_far ? own : so_far;
        });
      }
      for_lanes(cols.size(), [&](int64_t i) {
        scales[cols.begin + i] = to_float({largest[i]}) / kLargestCode;
        inverses[cols.begin + i] = inverse_scale(to_float({largest[i]}));
      });
    });
    pack_steps(source.row<uint16_t>(0), source.rows, source.cols, source.stride, to,
               [=, origin = origin_of(side)](const uint16_t* bits, int64_t col) {
                 return code_bits(to_float({bits[col]}), inverses[col], origin);
               });
  });
}

void pack_code_columns(const std::byte* codes, int64_t rows, int64_t cols, int64_t stride, const Factor& to) {
  vectorized([=] {
    pack_steps(reinterpret_cast<const uint8_t*>(codes), rows, cols, stride, to,
               [](const uint8_t* bytes, int64_t col) { return uint32_t{bytes[col]}; });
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
