// The kernels that models other than Llama need, against formulas in fp64.

#include <algorithm>
#include <array>
#include <numeric>

#include "tests/kernels/rig.h"
#include "weft/kernels/random.h"

namespace weft::testing {
namespace {

WEFT_DEVICE_SUITE(FormulaKernel);
WEFT_DEVICE_SUITE(LayerNormKernel);
WEFT_DEVICE_SUITE(StridedKernel);

using Element = std::function<double(int64_t row, int64_t col)>;

Matrix tabulate(int64_t rows, int64_t cols, const Element& element) {
  Matrix result(rows, cols);
  for (int64_t i = 0; i < rows * cols; ++i) result.values[i] = element(i / cols, i % cols);
  return result;
}

/// `function` takes as many of its arguments as there are inputs.
void expect_formula(Rig& rig, const Formula& formula, const std::vector<Array>& inputs,
                    const std::function<double(double, double, double)>& function) {
  const Matrix& first = inputs[0].initial();
  const Matrix expected = tabulate(first.rows, first.cols, [&](int64_t row, int64_t col) {
    const auto at = [&](size_t i) { return inputs[i % inputs.size()].initial().broadcast(row, col); };
    return function(at(0), at(1), at(2));
  });
  rig.expect_writes_and_adds(expected, rig.dtype, [&](View out) {
    std::vector<View> operands(inputs.begin(), inputs.end());
    operands.push_back(out);
    rig->map(formula, operands);
  });
}

void expect_activation(Rig& rig, const Formula& forward, const Formula& backward, double (*function)(double)) {
  for (const double scale : {3.0, 300.0}) {
    const Array x = rig.input(3, 150, scale), grad = rig.input(3, 150);
    expect_formula(rig, forward, {x}, [&](double value, double, double) { return function(value); });
    expect_formula(rig, backward, {grad, x}, [&](double g, double value, double) {
      return g * (function(value + 1e-6) - function(value - 1e-6)) / 2e-6;
    });
  }
}

TEST_P(FormulaKernel, ActivationsAndTheirSlopes) {
  using namespace formulas;
  for_each_rig(launch_options(), [](Rig& rig) {
    expect_activation(rig, Function{Function::Kind::relu}, FunctionBackward{Function::Kind::relu},
                      [](double x) { return std::max(x, 0.0); });
    expect_activation(rig, Gelu<NormalCdf>{}, GeluBackward<NormalCdf>{},
                      [](double x) { return x * std::erfc(-x / M_SQRT2) / 2; });
    expect_activation(rig, Gelu<TanhCdf>{}, GeluBackward<TanhCdf>{}, [](double x) {
      return x * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
    });
  });
}

TEST_P(FormulaKernel, SubtractionDivisionAndSoftmax) {
  for_each_rig(launch_options(), [](Rig& rig) {
    const Array a = rig.input(3, 50), b = rig.input(3, 50);
    const Array positive = rig.array(rig.random(3, 1) + Matrix(1, 1, 2), DType::f32);
    expect_formula(rig, formulas::Add{-1}, {a, b}, [](double x, double y, double) { return x - y; });
    expect_formula(rig, formulas::Divide{}, {a, positive}, [](double x, double y, double) { return x / y; });
    expect_formula(rig, formulas::DivideBackward{}, {a, b, positive},
                   [](double g, double x, double y) { return -g * x / (y * y); });
    expect_formula(rig, formulas::Softmax{}, {a, b, positive},
                   [](double x, double top, double sum) { return std::exp(x) / std::exp(top) / sum; });
    expect_formula(rig, formulas::SoftmaxBackward{}, {a, b, positive},
                   [](double g, double p, double mean) { return p * g - p * mean; });
  });
}

TEST_P(FormulaKernel, TheCounterCarriesAndCanBeHeld) {
  for_each_rig(launch_options(), [](Rig& rig) {
    const Array low = rig.scalar(0x1p24 - 2), high = rig.scalar(5);
    for (const double when : {1.0, 0.0, 0.25, 1.0}) {
      rig->map(formulas::CountUp{}, std::vector<View>{low, high, rig.scalar(when), low, high});
    }
    EXPECT_EQ(low.read()(0, 0), 1);
    EXPECT_EQ(high.read()(0, 0), 6);
  });
}

/// Each run of `width` columns less its mean. LayerNorm is RMSNorm after this, and the map is its own transpose.
Matrix centred(Matrix x, int64_t width) {
  for (auto run = x.values.begin(); run != x.values.end(); run += width) {
    const double mean = std::accumulate(run, run + width, 0.0) / static_cast<double>(width);
    std::for_each(run, run + width, [&](double& value) { value -= mean; });
  }
  return x;
}

TEST_P(LayerNormKernel, CentresRowsOrHeadsForwardAndBackward) {
  for_each_rig(launch_options(), [](Rig& rig) {
    for (const auto [rows, runs, width] :
         {std::array{0, 1, 8}, {3, 0, 8}, {5, 1, 37}, {4, 5, 6}, {9, 1, 1032}, {3, 3, 64}, {9, 1, 768}, {2, 1, 4099}}) {
      const int64_t cols = runs * width;
      const Array x = rig.input(rows, cols), grad = rig.input(rows, cols), weight = rig.input(1, width),
                  bias = rig.input(1, width);
      const Array residual = rig.array(Matrix(rows, cols, 2), rig.dtype), total = rig.output(rows, cols),
                  out = rig.output(rows, cols);
      const Array means = rig.output(rows, runs, DType::f32), inverse = rig.output(rows, runs, DType::f32);
      rig->layer_norm({.x = x,
                       .residual = residual,
                       .weight = weight,
                       .bias = bias,
                       .total = total,
                       .out = out,
                       .means = means,
                       .inverse_rms = inverse},
                      {0.01F});
      EXPECT_TRUE(is_near(total, x.initial() + residual.initial(), 0));

      const reference::Norm expected =
          reference::rms_norm(centred(total.read(), width), weight.initial(), grad.initial(), 0.01);
      const Matrix shifts =
          tabulate(1, cols, [&](int64_t, int64_t col) { return bias.initial()(0, col % bias.initial().cols); });
      EXPECT_TRUE(is_near(out, expected.out + shifts));
      const auto backward = [&](View grad_x, View grad_weight) {
        rig->layer_norm_backward({.grad_out = grad,
                                  .x = total,
                                  .weight = weight,
                                  .means = means,
                                  .inverse_rms = inverse,
                                  .grad_x = grad_x,
                                  .grad_weight = grad_weight},
                                 {});
      };
      rig.expect_writes_and_adds(centred(expected.grad_x, width), rig.dtype, [&](View to) { backward(to, {}); });
      rig.expect_writes_and_adds(expected.grad_weight, DType::f32, [&](View to) { backward({}, to); });
    }
  });
}

TEST_P(StridedKernel, GatherTransposesAndRepeatsAnyType) {
  for_each_rig(launch_options(), [](Rig& rig) {
    constexpr int64_t kRows = 45, kCols = 70;
    const Matrix values =
        tabulate(kRows, kCols, [](int64_t row, int64_t col) { return 16777217 + row * 7e5 + col * 3e6; });
    for (const DType type : {rig.dtype, DType::i32}) {
      const Array in = rig.contiguous(values, type), turned = rig.output(kCols, kRows, type),
                  twice = rig.output(2 * kRows, 19, type);
      rig->gather({.in = in, .out = turned}, {.col_stride = kCols, .dims = 1, .extent = {kCols}, .stride = {1}});
      EXPECT_EQ(turned.read().values,
                tabulate(kCols, kRows, [&](int64_t row, int64_t col) { return in.initial()(col, row); }).values);
      rig->gather({.in = in, .out = twice}, {.first = 3, .dims = 2, .extent = {2, kRows}, .stride = {0, kCols}});
      EXPECT_EQ(twice.read().values, tabulate(2 * kRows, 19, [&](int64_t row, int64_t col) {
                                       return in.initial()(row / 2, col + 3);
                                     }).values);
      rig->gather({.in = in, .out = rig.output(0, 4, type)}, {.dims = 1});
    }
  });
}

TEST_P(StridedKernel, DropoutTakesSixteenBitsOfPhiloxForEachElementOfASample) {
  for_each_rig(launch_options(), [](Rig& rig) {
    // A block of 3 by 530 in a whole of 5 by 601, which is five samples of 601 or many of 5.
    for (const int64_t sample_size : {601, 5}) {
      const Array x = rig.input(3, 530);
      const Array counter = rig.array(tabulate(1, 2, [](int64_t, int64_t col) { return 11 + col; }), DType::f32);
      const Array samples =
          rig.array(tabulate(1, 5 * 601 / sample_size, [](int64_t, int64_t col) { return 3 * col; }), DType::f32);
      const Matrix expected = tabulate(3, 530, [&](int64_t row, int64_t col) {
        const int64_t index = (row + 2) * 601 + col + 71, place = index % sample_size;
        const auto bits = formulas::philox((uint64_t{12} << 32) + 11, 1000 + 3 * (index / sample_size), place / 8);
        const double uniform = (bits.word[place % 8 / 2] >> (place % 2 * 16) & 0xffff) / 65536.0;
        return uniform < 0.25 ? 0 : x.initial()(row, col) / 0.75;
      });
      const DropoutOptions options{
          0.25F, 1000, sample_size, {.first = 2 * 601 + 71, .dims = 1, .extent = {3}, .stride = {601}}};
      rig.expect_writes_and_adds(expected, rig.dtype, [&](View out) {
        rig->dropout({.x = x, .counter = counter, .samples = samples, .out = out}, options);
      });
    }
  });
}

}  // namespace
}  // namespace weft::testing
