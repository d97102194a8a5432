#include <algorithm>
#include <array>

#include "tests/kernels/rig.h"
#include "weft/kernels/random.h"

namespace weft::testing {
namespace {

WEFT_DEVICE_SUITE(MapKernel);
WEFT_DEVICE_SUITE(SumKernel);
WEFT_DEVICE_SUITE(RandomKernel);

constexpr std::array<int64_t, 2> kMapShapes[] = {{0, 5}, {3, 0}, {1, 1}, {7, 1}, {5, 37}, {3, 1100}};

void map(const Rig& rig, const Formula& formula, const std::vector<View>& operands) { rig->map(formula, operands); }

using Inputs = const std::vector<double>&;

/// Applies `function` to the inputs' initial values, broadcast to the first one's shape.
Matrix elementwise(const std::vector<Array>& inputs, const std::function<double(Inputs)>& function) {
  Matrix result = inputs[0].initial();
  std::vector<double> values(inputs.size());
  for (int64_t row = 0; row < result.rows; ++row) {
    for (int64_t col = 0; col < result.cols; ++col) {
      for (size_t i = 0; i < inputs.size(); ++i) values[i] = inputs[i].initial().broadcast(row, col);
      result(row, col) = function(values);
    }
  }
  return result;
}

void expect_map(Rig& rig, const Formula& formula, const std::vector<Array>& inputs,
                const std::function<double(Inputs)>& function) {
  rig.expect_writes_and_adds(elementwise(inputs, function), rig.dtype, [&](View out) {
    std::vector<View> operands(inputs.begin(), inputs.end());
    operands.push_back(out);
    map(rig, formula, operands);
  });
}

Matrix row_of(const std::vector<double>& values) {
  Matrix result(1, std::ssize(values));
  result.values = values;
  return result;
}

double silu(double x) { return x / (1 + std::exp(-x)); }

TEST_P(MapKernel, AppliesFormulasAtEverySize) {
  for_each_rig(launch_options(), [](Rig& rig) {
    for (const auto [rows, cols] : kMapShapes) {
      const Array a = rig.input(rows, cols, 4), b = rig.input(rows, cols);
      rig.expect_writes_and_adds(Matrix(rows, cols, 2.5), rig.dtype,
                                 [&](View out) { map(rig, formulas::Fill{2.5F}, {out}); });
      expect_map(rig, formulas::Identity{}, {a}, [](Inputs x) { return x[0]; });
      expect_map(rig, formulas::Affine{3, -1}, {a}, [](Inputs x) { return 3 * x[0] - 1; });
      expect_map(rig, formulas::Add{}, {a, b}, [](Inputs x) { return x[0] + x[1]; });
      expect_map(rig, formulas::SwiGlu{}, {a, b}, [](Inputs x) { return silu(x[0]) * x[1]; });
    }
  });
}

TEST_P(MapKernel, BroadcastsRowsColumnsAndScalarsOfEitherType) {
  for_each_rig(launch_options(), [](Rig& rig) {
    const Array a = rig.input(6, 530);
    for (const auto [rows, cols] : {std::array{1, 530}, {6, 1}, {1, 1}}) {
      const Array b = rig.array(rig.random(rows, cols), DType::f32);
      expect_map(rig, formulas::Multiply{}, {a, b}, [](Inputs x) { return x[0] * x[1]; });
      const Array c = rig.input(rows, cols);
      rig.expect_writes_and_adds(Matrix(6, 530) + c.initial(), rig.dtype,
                                 [&](View out) { map(rig, formulas::Identity{}, {c, out}); });
    }
  });
}

TEST_P(MapKernel, RoundsToNearestEvenAndKeepsInfinitiesAndNaN) {
  for_each_rig(launch_options(), [](Rig& rig) {
    const Array in = rig.array(row_of({1 + 0x1p-8, 1 + 0x3p-8, 1 + 0x1.01p-8, -INFINITY, 3.4e38, NAN}), DType::f32);
    const Array out = rig.array(Matrix(1, 6), DType::bf16);
    map(rig, formulas::Identity{}, {in, out});
    std::vector<double> values = out.read().values;
    EXPECT_TRUE(std::isnan(values.back()));
    values.pop_back();
    EXPECT_EQ(values, (std::vector<double>{1, 1 + 0x1p-6, 1 + 0x1p-7, -INFINITY, INFINITY}));
  });
}

TEST_P(MapKernel, CopiesAndFillsIntegers) {
  for_each_rig(launch_options(), [](Rig& rig) {
    const Array ids = rig.array(row_of({16777217, -100, 0, INT32_MAX}), DType::i32);
    const Array copies = rig.output(2, 4, DType::i32);
    map(rig, formulas::Identity{}, {ids, copies});
    EXPECT_TRUE(is_near(copies, Matrix(2, 4) + ids.initial(), 0));
    map(rig, formulas::Fill{-100}, {copies});
    EXPECT_TRUE(is_near(copies, Matrix(2, 4, -100), 0));
  });
}

TEST_P(MapKernel, KeepIfDropsNaN) {
  for_each_rig(launch_options(), [](Rig& rig) {
    expect_map(rig, formulas::KeepIf{false}, {rig.output(2, 40)}, [](Inputs) { return 0; });
    expect_map(rig, formulas::KeepIf{true}, {rig.input(2, 40)}, [](Inputs x) { return x[0]; });
  });
}

TEST_P(MapKernel, SwiGluBackwardMatchesFiniteDifferencesAndSurvivesLargeGates) {
  for_each_rig(launch_options(), [](Rig& rig) {
    for (const double scale : {4.0, 300.0}) {
      const Array grad = rig.input(4, 150), gate = rig.input(4, 150, scale), up = rig.input(4, 150);
      const std::vector<Array> inputs{grad, gate, up};
      const Matrix grad_gate =
          elementwise(inputs, [](Inputs x) { return x[0] * x[2] * (silu(x[1] + 1e-5) - silu(x[1] - 1e-5)) / 2e-5; });
      rig.expect_writes_and_adds(
          grad_gate, rig.dtype, [&](View out) { map(rig, formulas::SwiGluBackward{}, {grad, gate, up, out, View{}}); });
      map(rig, formulas::SwiGluBackward{}, {grad, gate, up, gate, up});
      EXPECT_TRUE(is_near(gate, grad_gate));
      EXPECT_TRUE(is_near(up, elementwise(inputs, [](Inputs x) { return x[0] * silu(x[1]); })));
    }
  });
}

TEST_P(MapKernel, AdamWUpdatesSlabsInPlaceOrLeavesThemAlone) {
  for_each_rig(launch_options(), [](Rig& rig) {
    constexpr int64_t kSize = 33'001;
    const auto slab = [&](double shift) { return rig.array(rig.random(1, kSize) + Matrix(1, 1, shift), DType::f32); };
    const Array weight = slab(0), grad = slab(0), mean = slab(0), variance = slab(1.5), copy = rig.output(1, kSize);
    const auto update = [&](double grad_scale) {
      map(rig, formulas::AdamWUpdate{0.1F, 0.05F, 1e-3F, 0.2F},
          {weight, grad, mean, variance, rig.scalar(0.25), rig.scalar(grad_scale), rig.scalar(0.19), rig.scalar(0.0975),
           weight, mean, variance, copy});
    };
    update(0);
    EXPECT_EQ(weight.read().values, weight.initial().values);

    update(0.5);
    Matrix w = weight.initial(), m = mean.initial(), v = variance.initial();
    for (int64_t i = 0; i < kSize; ++i) {
      const double g = 0.5 * grad.initial()(0, i);
      m(0, i) = 0.9 * m(0, i) + 0.1 * g;
      v(0, i) = 0.95 * v(0, i) + 0.05 * g * g;
      w(0, i) -= 0.25 * (0.2 * w(0, i) + m(0, i) / 0.19 / (std::sqrt(v(0, i) / 0.0975) + 1e-3));
    }
    EXPECT_TRUE(is_near(weight, w));
    EXPECT_TRUE(is_near(copy, w));
    EXPECT_TRUE(is_near(mean, m));
    EXPECT_TRUE(is_near(variance, v));
  });
}

TEST_P(MapKernel, ClipsTheMeanGradientAndSkipsAStepThatIsEmptyOrNotFinite) {
  for_each_rig(launch_options(), [](Rig& rig) {
    const auto floats = [&](const std::vector<double>& values) { return rig.array(row_of(values), DType::f32); };
    const Array norm = rig.output(1, 5, DType::f32), scale = rig.output(1, 5, DType::f32);
    map(rig, formulas::ClipGradients{2}, {floats({16, 1024, 0, INFINITY, NAN}), floats({4, 4, 0, 4, 4}), norm, scale});
    EXPECT_TRUE(is_near(norm, row_of({1, 8, 0, INFINITY, NAN})));
    EXPECT_TRUE(is_near(scale, row_of({0.25, 0.0625, 0, 0, 0})));

    const Array first = floats({0, 0.1, 0.1}), second = floats({0, 0.05, 0.05});
    map(rig, formulas::AdamWCorrections{0.1F, 0.05F}, {first, second, floats({1, 1, 0}), first, second});
    EXPECT_TRUE(is_near(first, row_of({0.1, 1 - 0.9 * 0.9, 0.1})));
    EXPECT_TRUE(is_near(second, row_of({0.05, 1 - 0.95 * 0.95, 0.05})));
  });
}

TEST(Exponential, IsAccurateOverItsRangeAndRightAtItsEnds) {
  for (int step = -1250; step <= 1250; ++step) {
    const float x = static_cast<float>(step) * 0.1003F;
    EXPECT_NEAR(formulas::power_of_two(x) / std::exp2(double{x}), 1, 2e-7) << x;
  }
  EXPECT_EQ(formulas::exponential(0), 1);
  EXPECT_EQ(formulas::exponential(-INFINITY), 0);
  EXPECT_EQ(formulas::exponential(1000), INFINITY);
  EXPECT_TRUE(std::isnan(formulas::exponential(NAN)));
}

TEST_P(SumKernel, SumsRowsColumnsOrEverything) {
  for_each_rig(launch_options(), [](Rig& rig) {
    for (const auto [rows, cols] :
         {std::array{0, 5}, {3, 0}, {1, 1}, {7, 1}, {1, 9}, {70, 37}, {45, 1100}, {2, 2056}, {1030, 72}}) {
      const Array in = rig.array(rig.random(rows, cols) + Matrix(1, 1, 0.5), rig.dtype);
      for (const auto [out_rows, out_cols] : {std::array{1, cols}, {rows, 1}, {1, 1}}) {
        for (const SumOptions options : {SumOptions{false}, {true}}) {
          rig.expect_writes_and_adds(reference::sum(in.initial(), out_rows, out_cols, options),
                                     options.squares ? DType::f32 : rig.dtype,
                                     [&](View out) { rig->sum({.in = in, .out = out}, options); });
        }
      }
    }
  });
}

TEST_P(SumKernel, CountsExactlyWhereAFloatWouldRound) {
  for_each_rig(launch_options(), [](Rig& rig) {
    for (const auto [rows, cols] : {std::array{0, 5}, {3, 0}, {700, 1}, {7, 111}}) {
      Matrix values(rows, cols);
      double total = 0, non_negative = 0;
      for (int i = 0; i < rows * cols; ++i) {
        total += values.values[i] = i == 0 ? 16'777'217 : i % 5 - 1;
        non_negative += values.values[i] >= 0 ? 1 : 0;
      }
      const Array in = rig.array(values, DType::i32), out = rig.output(1, 1, DType::i32);
      rig->count({.in = in, .out = out}, {});
      EXPECT_EQ(out.read().values[0], total);
      rig->count({.in = in, .out = out.accumulating()}, {.non_negative = true});
      EXPECT_EQ(out.read().values[0], total + non_negative);
    }
  });
}

TEST(KernelOperands, KnowTheirNamesAndSurviveAFlatList) {
  EXPECT_TRUE(std::ranges::equal(GemmOperands<>::names(), std::array{"a", "b", "bias", "out", "live_rows"}));
  const std::array<int, 5> flat = GemmOperands<int>{.a = 1, .b = 2, .out = 4}.flat();
  EXPECT_EQ(flat, (std::array{1, 2, 0, 4, 0}));
  EXPECT_EQ(from_flat<GemmOperands>(std::span<const int>(flat)).b, 2);
}

TEST_P(SumKernel, StaysAccurateOverALongRow) {
  on_mesh({{"x", 1}}, [](const DeviceMesh& mesh) {
    constexpr int64_t kSize = 3'000'001;  // One float accumulator would be percents off.
    const auto memory = mesh.device().allocate(kSize * sizeof(float));
    const View slab{memory.get(), 1, kSize, kSize};
    const Array out(mesh.device(), Matrix(1, 1), DType::f32, false);
    mesh.kernels().map(formulas::Fill{0.3F}, std::array{slab});
    mesh.kernels().sum({.in = slab, .out = out}, {.squares = true});
    EXPECT_TRUE(is_near(out, Matrix(1, 1, 0.09 * kSize)));
  });
}

TEST(Philox, GivesThePublishedAnswers) {
  const auto words = [](formulas::RandomBits bits) { return std::to_array(bits.word); };
  EXPECT_EQ(words(formulas::philox(0, 0, 0)), (std::array{0x6627e8d5U, 0xe169c58dU, 0xbc57ac4cU, 0x9b00dbd8U}));
  EXPECT_EQ(words(formulas::philox(0x299f31d0a4093822, 0x0370734413198a2e, 0x85a308d3243f6a88)),
            (std::array{0xd16cfe09U, 0x94fdccebU, 0x5001e420U, 0x24126ea1U}));
}

Matrix draw(const Rig& rig, int64_t rows, int64_t cols, const RandomOptions& options) {
  const Array out = rig.output(rows, cols, DType::f32);
  rig->random_normal({.out = out}, options);
  return out.read();
}

TEST_P(RandomKernel, IsTheBoxMullerTransformOfPhilox) {
  for_each_rig(launch_options(), [](Rig& rig) {
    constexpr int64_t kFirst = int64_t{1} << 35;
    const Matrix values =
        draw(rig, 1, 2000, {.seed = 7, .stream = 3, .first_row = 1, .total_cols = kFirst, .mean = 1, .deviation = 2});
    for (int64_t i = 0; i < values.cols; ++i) {
      const formulas::RandomBits bits = formulas::philox(7, 3, (kFirst + i) / 4);
      const auto unit = [&](int64_t word) { return ((bits.word[(i & 2) + word] >> 9) + 0.5) * 0x1p-23; };
      const double angle = 2 * M_PI * unit(1);
      const double normal = std::sqrt(-2 * std::log(unit(0))) * (i % 2 == 0 ? std::cos(angle) : std::sin(angle));
      ASSERT_NEAR(values(0, i), 1 + 2 * normal, 1e-5) << i;
    }
  });
}

TEST_P(RandomKernel, GivesAShardTheBitsOfItsPartOfTheWhole) {
  for_each_rig(launch_options(), [](Rig& rig) {
    const Matrix whole = draw(rig, 60, 601, {.seed = 1, .total_cols = 601});
    for (const auto [row, col, rows, cols] : {std::array{7, 3, 11, 590}, {59, 600, 1, 1}, {4, 9, 0, 2}}) {
      EXPECT_EQ(draw(rig, rows, cols, {.seed = 1, .first_row = row, .first_col = col, .total_cols = 601}).values,
                reference::block(whole, row, col, rows, cols).values);
    }
  });
}

}  // namespace
}  // namespace weft::testing
