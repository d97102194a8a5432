// Elementwise functions, comparisons, arithmetic on integers, and new tensors.

#include <cfloat>
#include <cmath>

#include "tests/ops/op_test.h"

namespace weft::testing {
namespace {

WEFT_OP_SUITE(Functions);
WEFT_OP_SUITE(Comparison);
WEFT_OP_SUITE(Integers);
WEFT_OP_SUITE(Creation);

/// An op, with its value and its slope in fp64.
struct KnownFunction {
  const char* name;
  DTensor (*op)(const DTensor&);
  double (*value)(double);
  double (*slope)(double);
};

double logistic(double x) { return 1 / (1 + std::exp(-x)); }
double signum(double x) { return static_cast<double>(x > 0) - static_cast<double>(x < 0); }

const KnownFunction kKnownFunctions[] = {
    {"exp", exp, [](double x) { return std::exp(x); }, [](double x) { return std::exp(x); }},
    {"log", log, [](double x) { return std::log(x); }, [](double x) { return 1 / x; }},
    {"sqrt", sqrt, [](double x) { return std::sqrt(x); }, [](double x) { return 0.5 / std::sqrt(x); }},
    {"rsqrt", rsqrt, [](double x) { return 1 / std::sqrt(x); },
     [](double x) { return -0.5 / std::pow(std::sqrt(x), 3); }},
    {"tanh", tanh, [](double x) { return std::tanh(x); }, [](double x) { return std::pow(std::cosh(x), -2); }},
    {"sigmoid", sigmoid, logistic, [](double x) { return logistic(x) * logistic(-x); }},
    {"silu", silu, [](double x) { return x * logistic(x); },
     [](double x) { return logistic(x) * (1 + x * logistic(-x)); }},
    {"logsigmoid", logsigmoid, [](double x) { return x < -40 ? x : -std::log1p(std::exp(-x)); },
     [](double x) { return logistic(-x); }},
    {"relu", relu, [](double x) { return x < 0 ? 0 : x; }, [](double x) { return x <= 0 ? 0.0 : 1.0; }},
    {"abs", abs, [](double x) { return std::abs(x); }, signum},
    {"sign", sign, signum, [](double) { return 0.0; }}};

/// Both signs of magnitudes from 1e-20 to 1e20, closely spaced up to 110, and the special values.
Floats awkward_floats() {
  Floats values{0, INFINITY, 1, 1 + FLT_EPSILON, 1 - FLT_EPSILON, 88.7F, 88.8F, FLT_MAX};
  for (int i = -200; i <= 200; ++i) values.push_back(std::pow(10.0F, static_cast<float>(i) / 10));
  for (int i = 1; i <= 1000; ++i) values.push_back(static_cast<float>(i * i) * 1.1e-4F);
  for (const float value : Floats(values)) values.push_back(-value);
  values.push_back(NAN);
  return values;
}

bool is_close(float actual, double expected, double relative, double absolute) {
  const auto rounded = static_cast<float>(expected);
  if (!std::isfinite(rounded)) return actual == rounded || (std::isnan(actual) && std::isnan(rounded));
  return std::abs(actual - expected) <= relative * std::abs(expected) + absolute;
}

TEST_P(Functions, ValuesAndGradientsAreThoseOfFp64OverTheWholeRange) {
  on_one_device([](const DeviceMesh& mesh) {
    const Floats inputs = awkward_floats();
    for (const auto& [name, op, value, slope] : kKnownFunctions) {
      const DTensor x = tensor(mesh, {std::ssize(inputs)}, inputs).detach(true), y = op(x);
      sum(y).backward();
      const Floats values = y.full_tensor().values(), slopes = x.grad().full_tensor().values();
      for (size_t i = 0; i < inputs.size(); ++i) {
        // Denormal results may be flushed to zero. A slope such as 1 - y * y keeps the rounding error of y.
        ASSERT_TRUE(is_close(values[i], value(inputs[i]), 4 * FLT_EPSILON, 1e-35))
            << name << '(' << inputs[i] << ") = " << values[i];
        ASSERT_TRUE(is_close(slopes[i], slope(inputs[i]), 16 * FLT_EPSILON, 4 * FLT_EPSILON))
            << name << "'(" << inputs[i] << ") = " << slopes[i];
      }
    }
  });
}

TEST_P(Functions, HoldUnderEverySharding) {
  const auto anywhere = [](In x) {
    return std::vector{exp(x[0]),        tanh(x[0]), sigmoid(x[0]), silu(x[0]),
                       logsigmoid(x[0]), abs(x[0]),  sign(x[0]),    clamp(x[0], -0.51, 0.51)};
  };
  expect_op(anywhere, {{{5, 2}}});
  expect_op([](In x) { return std::vector{log(x[0]), sqrt(x[0]), rsqrt(x[0])}; }, {distinct({5, 2}, 2)});
  expect_op([](In x) { return tanh(exp(x[0])); }, {bf16({5, 2})});
  expect_op([](In x) { return std::vector{maximum(x[0], x[1]), minimum(x[1], x[0]), maximum(0.01, x[0])}; },
            {distinct({5, 2}), {.shape = {2}, .values = {-0.11F, 0.11F}}});
}

TEST_P(Functions, ClampAndExtremaFollowPyTorchAtTiesAndNaN) {
  on_mesh({{"x", 2}}, [](const DeviceMesh& mesh) {
    const auto leaf = [&](const Floats& values) { return tensor(mesh, {5}, values, Shard{0}).detach(true); };
    const DTensor x = leaf({-INFINITY, -1, 0, 1, NAN}), clamped = clamp(x, -1, 1);
    sum(clamped + 10 * clamp(x, {}, 0)).backward();
    expect_values(clamped, {5}, {-1, -1, 0, 1, NAN});
    expect_values(x.grad(), {5}, {10, 10, 1, 0, 0});
    expect_values(clamp(x, {}, -1), {5}, {-INFINITY, -1, -1, -1, NAN});
    expect_values(clamp(x, 1, -1), {5}, {-1, -1, -1, -1, NAN});
    EXPECT_TRUE(fails_with({"clamp", "bound"}, [&] { clamp(x, {}, {}); }));

    const DTensor a = leaf({1, 2, 3, NAN, 0}), b = leaf({2, 2, 2, 0, NAN}), high = maximum(a, b), low = minimum(a, b);
    sum(high + 10 * low).backward();
    expect_values(high, {5}, {2, 2, 3, NAN, NAN});
    expect_values(low, {5}, {1, 2, 2, NAN, NAN});
    expect_values(a.grad(), {5}, {10, 5.5, 1, 11, 11});
    expect_values(b.grad(), {5}, {1, 5.5, 10, 11, 11});
  });
}

TEST_P(Comparison, HoldsUnderEverySharding) {
  const auto all = [](In x) {
    return std::vector<DTensor>{x[0] < x[1], x[0] >= x[1], (x[0] == x[1]) | (x[0] > 0), (x[0] != 1) & ~x[1]};
  };
  expect_op(all, {{{5, 2}}, {{2}}});
  expect_op(all, {ids({5, 1}, 3), ids({4}, 3)});
  expect_op([](In x) { return std::vector{where(x[0], x[1], x[2]), where(x[0], 2, x[1])}; },
            {ids({5, 1}, 2), {{5, 2}}, {{2}}});
  expect_op([](In x) { return where(x[0], x[1], x[1] * x[0]); }, {ids({2, 1, 4}, 2), bf16({2, 3, 4})});
}

TEST_P(Comparison, OnlyInequalityHoldsForNaN) {
  on_mesh({{"x", 2}}, [](const DeviceMesh& mesh) {
    const DTensor x = tensor(mesh, {5}, {-INFINITY, -0.0F, 0.1F, INFINITY, NAN}, Shard{0});
    expect_integers(x < 0, {1, 0, 0, 0, 0});
    expect_integers(x <= 0, {1, 1, 0, 0, 0});
    expect_integers(x > 0, {0, 0, 1, 1, 0});
    expect_integers(0.1 >= x, {1, 1, 1, 0, 0});
    expect_integers(x == 0, {0, 1, 0, 0, 0});
    expect_integers(x != 0, {1, 0, 1, 1, 1});
    expect_integers(cast(x, DType::bf16) == 0.1, {0, 0, 1, 0, 0});
    expect_integers(logical_and(x, x > 0), {0, 0, 1, 1, 0});
    expect_integers(logical_or(x < 0, x == 0), {1, 1, 0, 0, 0});
    expect_integers(logical_not(x), {0, 1, 0, 0, 0});
  });
}

TEST_P(Comparison, WhereIgnoresTheSideThatItDoesNotChoose) {
  on_mesh({{"x", 2}}, [](const DeviceMesh& mesh) {
    const DTensor x = tensor(mesh, {3}, {NAN, 2, INFINITY}, Shard{0}).detach(true);
    const DTensor keep = id_tensor(mesh, {3}, {0, INT32_MIN, 0}), y = where(keep, x, -1);
    y.backward(tensor(mesh, {3}, {NAN, 3, 5}));
    expect_values(y, {3}, {-1, 2, -1});
    expect_values(x.grad(), {3}, {0, 3, 0});
    expect_values(where(keep, 0.5, 2), {3}, {2, 0.5, 2});
    EXPECT_TRUE(fails_with({"where", "i32", "f32"}, [&] { where(x, x, 0); }));
    EXPECT_TRUE(fails_with({"where", "f32", "bf16"}, [&] { where(keep, x, cast(x, DType::bf16)); }));
  });
}

// `if (a < b)` would test whether the result is null.
static_assert(!std::is_constructible_v<bool, Condition>);

TEST_P(Integers, AreExactWhereFloatsAreNot) {
  on_mesh({{"x", 3}}, [](const DeviceMesh& mesh) {
    constexpr int32_t kOdd = (1 << 24) + 1;
    // The last two have the bits of a NaN and of a denormal float.
    const DTensor x = id_tensor(mesh, {4}, {kOdd - 1, kOdd, -5, 1}).redistribute(mesh, {Shard{0}});
    expect_integers(x == kOdd, {0, 1, 0, 0});
    expect_integers(x < kOdd, {1, 0, 1, 1});
    expect_integers(x + 2, {kOdd + 1, kOdd + 2, -3, 3});
    expect_integers(1 - x * 3 + x, {3 - 2 * kOdd, 1 - 2 * kOdd, 11, -1});
    expect_integers(abs(-x), {kOdd - 1, kOdd, 5, 1});
    expect_integers(sign(x) + relu(x), {kOdd, kOdd + 1, -1, 2});
    expect_integers(clamp(x, 0, kOdd), {kOdd - 1, kOdd, 0, 1});
    expect_integers(where(x > 1, x, -kOdd), {kOdd - 1, kOdd, -kOdd, -kOdd});
    expect_integers(sum(x), {2 * kOdd - 5});
    expect_integers(sum(x * id_tensor(mesh, {2, 1}, {1, 3}), {1}), {2 * kOdd - 5, 6 * kOdd - 15});
    expect_integers(sum(x * id_tensor(mesh, {2, 1}, {1, 2}), {0}), {3 * kOdd - 3, 3 * kOdd, -15, 3});
    expect_integers(x.redistribute(mesh, {Partial{}}).redistribute(mesh, {Shard{0}}), {kOdd - 1, kOdd, -5, 1});
    EXPECT_TRUE(fails_with({"less", "i32", "4294967296"}, [&] { return x < (int64_t{1} << 32); }));
  });
}

TEST_P(Integers, BecomeFloatsAsInPyTorch) {
  on_mesh({{"x", 2}}, [](const DeviceMesh& mesh) {
    const DTensor x = id_tensor(mesh, {3}, {-3, 0, 4}), halves = x / 2;
    expect_values(halves, {3}, {-1.5, 0, 2});
    expect_values(x * 0.5 + x / full(mesh, {}, 3), {3}, {-2.5, 0, 2 + 4.0F / 3});
    expect_values(6 / (x + 6), {3}, {2, 1, 0.6F});
    expect_values(sqrt(x * x), {3}, {3, 0, 4});
    expect_values(mean(x > 0), {}, {1.0F / 3});
    expect_values(cast(x, DType::bf16), {3}, {-3, 0, 4});
    expect_integers(x < 0.5, {1, 1, 0});
    expect_integers(cast(halves.detach(true), DType::i32), {-1, 0, 2});
    EXPECT_FALSE(cast(halves.detach(true), DType::i32).requires_grad());
    EXPECT_EQ((x * cast(halves, DType::bf16)).dtype(), DType::bf16);
  });
}

TEST_P(Integers, HoldUnderEverySharding) {
  const auto arithmetic = [](In x) {
    return std::vector{x[0] + x[1], x[0] * x[1] - 1, minimum(x[0], x[1]), cast(x[0], DType::f32)};
  };
  expect_op(arithmetic, {ids({5, 2}, 9), ids({2}, 9)});
  expect_op([](In x) { return std::vector{sum(x[0]), sum(x[0], {0, 2}) + 1, sum(x[0], {2}), mean(x[0], {1})}; },
            {ids({2, 5, 4}, 9)});
}

TEST_P(Creation, MakesRangesAndConstants) {
  on_mesh({{"x", 2}}, [](const DeviceMesh& mesh) {
    expect_integers(arange(mesh, 3), {0, 1, 2});
    expect_integers(arange(mesh, INT32_MAX, INT32_MAX - 5, -2), {INT32_MAX, INT32_MAX - 2, INT32_MAX - 4});
    expect_integers(arange(mesh, 0), {});
    expect_integers(sum(arange(mesh, 1500)), {1500 * 1499 / 2});
    expect_values(arange(mesh, 1, 2, 0.25), {4}, {1, 1.25, 1.5, 1.75});
    expect_integers(full(mesh, {2, 1}, 16777217), {16777217, 16777217});
    expect_values(full(mesh, {1, 2}, -INFINITY, DType::bf16), {1, 2}, {-INFINITY, -INFINITY});
    expect_values(full(mesh, {}, 0.5), {}, {0.5});
    const DTensor like = full_like(counting(mesh, {3}, Shard{0}), 7);
    expect_values(like, {3}, {7, 7, 7});
    EXPECT_EQ(like.placement("x"), Placement(Shard{0}));
    EXPECT_TRUE(fails_with({"arange", "from 0 to 5"}, [&] { arange(mesh, 0, 5, -1); }));
    EXPECT_TRUE(fails_with({"arange", "steps of 0"}, [&] { arange(mesh, 0, 5, 0); }));
    EXPECT_TRUE(fails_with({"full", "[2, -1]"}, [&] { full(mesh, {2, -1}, 0); }));
  });
}

TEST_P(Creation, HoldsUnderEverySharding) {
  const auto made = [](In x) {
    return std::vector{x[0] * arange(x[0].mesh(), 2), x[0] + full(x[0].mesh(), {5, 1}, 0.5), full_like(x[0], 3)};
  };
  expect_op(made, {{{5, 2}}});
}

}  // namespace
}  // namespace weft::testing

namespace outside_weft {

using namespace weft;

TEST(MathNames, StillMeanTheStandardFunctionsOfNumbers) {
  using std::max;
  EXPECT_DOUBLE_EQ(log(exp(1.0)) + sqrt(4.0) + tanh(0.0) + abs(-2) + max(1, 2), 7);
}

}  // namespace outside_weft
