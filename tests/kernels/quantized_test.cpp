// Products in 8 bits, against references that round in fp64 and share nothing with the kernels.

#include <fmt/format.h>

#include "tests/kernels/rig.h"
#include "tests/support/eight_bits.h"
#include "tests/support/errors.h"
#include "tests/support/fallbacks.h"

namespace weft::testing {
namespace {

Matrix transposed(const Matrix& matrix) {
  Matrix result(matrix.cols, matrix.rows);
  for (int64_t i = 0; i < std::ssize(matrix.values); ++i) result(i % matrix.cols, i / matrix.cols) = matrix.values[i];
  return result;
}

/// A matrix whose rows have been rounded to 8 bits.
struct Rounded {
  Rounded(const Matrix& values, GemmDType format) : codes(values), scales(values.rows, 1) {
    for (int64_t row = 0; row < values.rows; ++row) {
      const std::span line(codes.values.data() + row * codes.cols, codes.cols);
      double largest = 0;
      for (const double value : line) largest = std::max(largest, std::abs(value));
      if (largest == 0) {
        scales(row, 0) = 0;
      } else if (format == GemmDType::int8) {
        scales(row, 0) = static_cast<float>(largest) / 127;
        for (double& value : line) value = std::nearbyint(value * (127 / static_cast<float>(largest)));
      } else {
        scales(row, 0) = std::exp2(std::ceil(std::log2(largest / 448)));
        for (double& value : line) value = nearest_e4m3(value / scales(row, 0));
      }
    }
  }

  static double nearest_e4m3(double value) {
    const double step = std::ldexp(1, std::max(std::ilogb(value), -6) - 3);
    return std::nearbyint(value / step) * step;
  }

  Matrix codes, scales;
};

/// In int8, pads the rows with zeros and multiplies each 16 columns by Hadamard's matrix, in sums of two floats.
Matrix mixed(const Matrix& values, GemmDType format) {
  if (format != GemmDType::int8) return values;
  Matrix result(values.rows, round_up<int64_t>(values.cols, 16));
  for (int64_t i = 0; i < std::ssize(values.values); ++i) result(i / values.cols, i % values.cols) = values.values[i];
  for (const size_t distance : {1, 2, 4, 8}) {
    for (size_t i = 0; i < result.values.size(); ++i) {
      if ((i & distance) != 0) continue;
      const auto low = static_cast<float>(result.values[i]), high = static_cast<float>(result.values[i + distance]);
      result.values[i] = low + high;
      result.values[i + distance] = low - high;
    }
  }
  return result;
}

/// The columns of an operand of a weight's gradient, as rows. In int8, some tokens change sign before they are mixed.
Matrix mixed_tokens(const Matrix& values, GemmDType format) {
  Matrix lines = transposed(values);
  for (int64_t i = 0; i < std::ssize(lines.values) && format == GemmDType::int8; ++i) {
    if (const int64_t token = i % lines.cols; (token % 4 == 3) != (token % 16 >= 12)) lines.values[i] *= -1;
  }
  return mixed(lines, format);
}

/// Its scales undo the growth from mixing twice.
Rounded rounded_right(const Matrix& lines, GemmDType format) {
  Rounded right(lines, format);
  for (double& scale : right.scales.values) scale /= format == GemmDType::int8 ? 16 : 1;
  return right;
}

/// a bᵀ, with each rounding that the CPU makes. Sums of codes are exact in fp64.
Matrix scaled_product(const Rounded& a, const Rounded& b) {
  Matrix sums = reference::product(a.codes, b.codes, {.transpose_b = true});
  for (int64_t i = 0; i < std::ssize(sums.values); ++i) {
    sums.values[i] = static_cast<float>(sums.values[i]) * static_cast<float>(a.scales(i / sums.cols, 0)) *
                     static_cast<float>(b.scales(i % sums.cols, 0));
  }
  return sums;
}

/// Adds as much of `terms` + `bias` to `out` as it has room for.
void add_terms(const Matrix& terms, const Matrix& bias, DType type, Matrix& out) {
  for (int64_t row = 0; row < out.rows; ++row) {
    for (int64_t col = 0; col < out.cols; ++col) {
      const float sum = static_cast<float>(terms(row, col)) + static_cast<float>(bias.rows > 0 ? bias(0, col) : 0);
      const float total = static_cast<float>(out(row, col)) + sum;
      out(row, col) = type == DType::bf16 ? to_float(to_bfloat16(total)) : total;
    }
  }
}

/// Adds the GEMM of `a` and `b`, which are as they were before any rounding, to `out`.
Matrix add_gemm(GemmDType format, Matrix a, const Matrix& b, Matrix bias, GemmOptions options, DType type, Matrix out) {
  if (options.transpose_b) a = mixed(a, format);
  if (options.transpose_a) a = mixed_tokens(a, format);
  const int64_t depth = a.cols;
  const int64_t run = format == GemmDType::fp8 ? depth + 1 : options.transpose_a ? 1024 : 65536;
  const bool is_input_gradient = !options.transpose_a && !options.transpose_b;
  Rounded weight = rounded_right(mixed(b, format), format);
  if (is_input_gradient) {
    for (int64_t i = 0; i < std::ssize(a.values); ++i)
      a.values[i] = static_cast<float>(a.values[i] * weight.scales(i % depth, 0));
    weight.codes = transposed(weight.codes);
    weight.scales = Matrix(weight.codes.rows, 1, 1);
  }
  for (int64_t first = 0; first == 0 || first < depth; first += run, bias = {}) {
    const auto part = [&](const Matrix& lines) {
      return block(lines, 0, first, lines.rows, std::min(run, depth - first));
    };
    Rounded right = options.transpose_a ? rounded_right(part(mixed_tokens(b, format)), format) : weight;
    if (!options.transpose_a) right.codes = part(weight.codes);
    const Matrix terms = scaled_product({part(a), format}, right);
    add_terms(is_input_gradient ? mixed(terms, format) : terms, bias, type, out);
  }
  return out;
}

/// Its rows and columns differ in size, so that a scale in the wrong place shows.
Array uneven_input(Rig& rig, int64_t rows, int64_t cols) {
  Matrix values = rig.random(rows, cols);
  for (int64_t i = 0; i < rows * cols; ++i)
    values.values[i] *= static_cast<double>((1 + i / cols % 5) * (1 + i % cols % 3));
  return rig.array(values, DType::bf16);
}

Array quantized_copy(Rig& rig, const Array& weight) {
  Array rows = rig.contiguous(Matrix(weight.view().rows, quantized_cols(weight.view().cols), NAN), DType::bf16);
  rig->quantize({.in = weight, .out = rows});
  return rows;
}

constexpr GemmOptions kQuantizedForms[] = {
    {.transpose_b = true, .quantized = true}, {.quantized = true}, {.transpose_a = true, .quantized = true}};

class QuantizedKernel : public EightBitTest {
 protected:
  static void in_bf16(const std::function<void(Rig&)>& body) {
    for_each_rig(launch_options(), [&](Rig& rig) {
      if (rig.dtype == DType::bf16) body(rig);
    });
  }

  static void expect_result(const Array& out, const Matrix& expected) {
    if (on_cpu()) {
      EXPECT_EQ(out.read().values, expected.values);
    } else {
      // Tensor cores add FP8 products in about 14 bits, and that may tip a rounding to bf16.
      EXPECT_TRUE(is_near(out, expected, out.view().dtype == DType::bf16 ? 0x1p-8 : 1e-3));
    }
  }

  static void expect_products(Rig& rig, int64_t rows, int64_t cols, int64_t depth) {
    for (const GemmOptions options : kQuantizedForms) {
      SCOPED_TRACE(
          fmt::format("{} x {} x {}, transposed {} {}", rows, cols, depth, options.transpose_a, options.transpose_b));
      const Array a = options.transpose_a ? uneven_input(rig, depth, rows) : uneven_input(rig, rows, depth);
      const Array b = options.transpose_b ? uneven_input(rig, cols, depth) : uneven_input(rig, depth, cols);
      const Array right = options.transpose_a ? b : quantized_copy(rig, b);
      for (const bool adds : {false, true}) {
        const DType type = adds == options.transpose_a ? DType::f32 : DType::bf16;
        const Array bias = options.transpose_b && adds ? rig.input(1, cols) : Array();
        const Array out = adds ? rig.array(rig.random(rows, cols), type) : rig.output(rows, cols, type);
        rig->gemm({.a = a, .b = right, .bias = bias, .out = out.accumulating(adds)}, options);
        expect_result(out, add_gemm(format(), a.initial(), b.initial(), bias.initial(), options, type,
                                    adds ? out.initial() : Matrix(rows, cols)));
      }
    }
  }
};
INSTANTIATE_TEST_SUITE_P(, QuantizedKernel, ::testing::ValuesIn(kBackends), ::testing::PrintToStringParamName());

TEST_P(QuantizedKernel, GivesALinearLayersThreeProductsOfTheRoundedOperands) {
  in_bf16([](Rig& rig) {
    constexpr int64_t kShapes[][3] = {{0, 5, 3},   {4, 0, 3},    {4, 5, 0},     {1, 1, 1},
                                      {7, 19, 33}, {24, 64, 32}, {131, 137, 70}};
    for (const auto& [rows, cols, depth] : kShapes) expect_products(rig, rows, cols, depth);
  });
}

TEST_P(QuantizedKernel, CutsALargeProductIntoBlocksAndRuns) {
  if (!on_cpu()) GTEST_SKIP() << "these are the CPU's blocks";
  in_bf16([](Rig& rig) {
    expect_products(rig, 2070, 3, 5);
    expect_products(rig, 19, 1100, 9);
    expect_products(rig, 18, 17, 3201);
    expect_products(rig, 1, 1, 65536 + 70);
  });
}

TEST_P(QuantizedKernel, GivesEachExpertItsOwnProducts) {
  in_bf16([](Rig& rig) {
    // The piece begins inside the first group, the second is empty, and the last rows are dead.
    constexpr int64_t kFirst = 10, kRows = 150, kLive = 140, kIn = 20, kOut = 35, kEnds[] = {0, 3, 3, 134, kLive};
    Matrix ends(1, 5);
    for (int i = 1; i < 5; ++i) ends(0, i) = static_cast<double>(kFirst + kEnds[i]);
    const Array offsets = rig.array(ends, DType::i32), weights = uneven_input(rig, 4 * kOut, kIn);
    const auto piece = [&](int64_t cols) {
      Matrix values = uneven_input(rig, kRows, cols).initial();
      std::fill(values.values.begin() + kLive * cols, values.values.end(), NAN);
      return rig.array(values, DType::bf16);
    };
    const Array x = piece(kIn), dy = piece(kOut), rounded = quantized_copy(rig, weights);
    for (GemmOptions options : kQuantizedForms) {
      const bool stacks = options.transpose_a;
      const Array& a = options.transpose_b ? x : dy;
      const int64_t cols = options.transpose_b ? kOut : kIn;
      const Array out = rig.array(Matrix(stacks ? 4 * kOut : kRows, cols, 7), DType::f32);
      options.first_row = kFirst;
      rig->grouped_gemm({a, stacks ? x : rounded, offsets, out}, options);

      Matrix expected = out.initial();
      for (int group = 0; group < 4; ++group) {
        const int64_t first = kEnds[group], rows = kEnds[group + 1] - first;
        const auto own = [&](const Array& all) { return block(all.initial(), first, 0, rows, all.view().cols); };
        const Matrix b = stacks ? own(x) : block(weights.initial(), group * kOut, 0, kOut, kIn);
        const Matrix part = add_gemm(format(), own(a), b, {}, options, DType::f32, Matrix(stacks ? kOut : rows, cols));
        std::ranges::copy(part.values, expected.values.begin() + (stacks ? group * kOut : first) * cols);
      }
      expect_result(out, expected);
    }
  });
}

TEST_P(QuantizedKernel, DequantizingGivesTheRoundedWeight) {
  in_bf16([](Rig& rig) {
    Matrix values = rig.random(5, 43);
    for (int64_t i = 0; i < 43; ++i) {
      values(1, i) = 0;
      values(2, i) = std::ldexp(values(2, i), -static_cast<int>(i) / 2);
    }
    const Array weight = rig.array(values, DType::bf16), out = rig.output(5, 43);
    rig->dequantize({.in = quantized_copy(rig, weight), .out = out});
    auto [codes, scales] = rounded_right(mixed(weight.initial(), format()), format());
    for (int64_t i = 0; i < 5 * codes.cols; ++i) codes.values[i] *= scales(i / codes.cols, 0);
    EXPECT_TRUE(is_near(out, block(mixed(codes, format()), 0, 0, 5, 43), 0));
  });
}

TEST_P(QuantizedKernel, AValueThatIsNotFiniteReachesTheResult) {
  in_bf16([](Rig& rig) {
    for (const GemmOptions options : kQuantizedForms) {
      for (const double value : {NAN, -INFINITY}) {
        Matrix values = rig.random(16, 16);
        values(3, 3) = value;
        const Array bad = rig.array(values, DType::bf16), good = rig.input(16, 16), out = rig.output(16, 16);
        const auto result = [&](const Array& a, const Array& b) {
          rig->gemm({.a = a, .b = options.transpose_a ? b : quantized_copy(rig, b), .out = out}, options);
          return out.read();
        };
        EXPECT_FALSE(std::isfinite(result(good, bad)(5, 3)));
        EXPECT_FALSE(std::isfinite(result(bad, good)(3, 5)));
        EXPECT_TRUE(std::isfinite(out.read()(4, 5)));
      }
    }
  });
}

TEST(QuantizedKernels, ACpuWithoutVnniSaysSo) {
  if (cpu::has_vnni()) GTEST_SKIP() << "this CPU has VNNI; the test kernels_on_avx2 hides it";
  const std::shared_ptr<Device> device = make_cpu_device();
  Rig rig(*device, {.threads = 1}, DType::bf16, false);
  const Array x = rig.input(2, 2);
  EXPECT_TRUE(fails_with({"VNNI"}, [&] { quantized_copy(rig, x); }));
  EXPECT_TRUE(fails_with({"VNNI"}, [&] { rig->gemm({.a = x, .b = x, .out = rig.output(2, 2)}, kQuantizedForms[2]); }));
}

class Fp8SelfCheck : public QuantizedKernel {
 protected:
  static std::vector<std::string> fallbacks_on(int64_t cols) {
    const std::shared_ptr<Device> device = make_cuda_device(0);
    Rig rig(*device, {.linear = GetParam().linear}, DType::bf16, false);
    return fallbacks_of([&] { expect_products(rig, 9, cols, 20); });
  }
};
INSTANTIATE_TEST_SUITE_P(, Fp8SelfCheck, ::testing::Values(kBackends[1]), ::testing::PrintToStringParamName());

TEST_P(Fp8SelfCheck, PassesCublasAndTheExpertsKernel) {
  EXPECT_THAT(fallbacks_on(24), ::testing::IsEmpty());
  const std::shared_ptr<Device> device = make_cuda_device(0);
  Rig rig(*device, {}, DType::bf16, false);
  Matrix ends(1, 4, 20);
  ends(0, 0) = 0;
  const Array x = rig.input(20, 8), weights = quantized_copy(rig, rig.input(24, 8));
  for (const GemmOptions options : kQuantizedForms) {
    const Array out = rig.output(options.transpose_a ? 24 : 20, 8);
    EXPECT_NO_THROW(
        rig->grouped_gemm({x, options.transpose_a ? x : weights, rig.array(ends, DType::i32), out}, options));
  }
}

#ifdef WEFT_CUDA_HOST
TEST_P(Fp8SelfCheck, OurKernelTakesOverWhereCublasRefusesOrIsWrong) {
  EXPECT_THAT(fallbacks_on(5), ::testing::Contains(says("cuBLASLt in FP8", "no algorithm")));
  const PlantedFault fault("cublas_fp8");
  EXPECT_THAT(fallbacks_on(24), ::testing::ElementsAre(says("cuBLASLt in FP8", "failed its self-check")));
}

TEST_P(Fp8SelfCheck, AnOlderGpuSaysSo) {
  const PlantedFault fault("ampere");
  EXPECT_TRUE(fails_with({"compute capability 9.0", "8.x"}, [] { fallbacks_on(24); }));
}
#endif

}  // namespace
}  // namespace weft::testing
