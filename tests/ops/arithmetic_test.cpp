#include <cmath>

#include "tests/ops/op_test.h"

namespace weft::testing {
namespace {

WEFT_OP_SUITE(Arithmetic);
WEFT_OP_SUITE(Activation);
WEFT_OP_SUITE(Reduction);
WEFT_OP_SUITE(Matmul);

TEST_P(Arithmetic, FourOperationsHoldUnderEverySharding) {
  expect_op([](In x) { return x[0] + x[1]; }, {{{5, 2}}, {{5, 2}}});
  expect_op([](In x) { return x[0] - x[1]; }, {{{5, 2}}, {{5, 2}}});
  expect_op([](In x) { return x[0] * x[1]; }, {{{5, 2}}, {{5, 2}}});
  expect_op([](In x) { return x[0] / x[1]; }, {{{5, 2}}, {{5, 2}}});
}

TEST_P(Arithmetic, BroadcastsRowsColumnsScalarsAndMiddleDimensions) {
  expect_op([](In x) { return x[0] + x[1]; }, {{{5, 4}}, {{4}}});
  expect_op([](In x) { return x[0] - x[1]; }, {{{5, 1}}, {{4}}});
  expect_op([](In x) { return x[0] / x[1]; }, {{{}}, {{2, 4}}});
  expect_op([](In x) { return x[0] * x[1]; }, {{{2, 4, 3}}, {{4, 3}}});
  expect_op([](In x) { return x[0] / x[1]; }, {{{2, 1, 3}}, {{1, 4, 1}}});
}

TEST_P(Arithmetic, TakesOneTensorAsBothOperands) {
  // NOLINTNEXTLINE(misc-redundant-expression): one tensor on both sides is what is tested.
  expect_op([](In x) { return std::vector{x[0] + x[0], x[0] - x[0], x[0] * x[0], x[0] / x[0]}; }, {{{5, 2}}});
}

TEST_P(Arithmetic, TakesNumbersOnEitherSide) {
  expect_op([](In x) { return std::vector{x[0] + 2, 3 * x[0], 1 - x[0], -x[0], 2 / x[0]}; }, {{{5, 2}}});
}

TEST_P(Arithmetic, WorksInBf16AndCastsBetweenTypes) {
  expect_op([](In x) { return (x[0] - x[1]) * x[2]; }, {bf16({5, 4}), bf16({4}), {{}}});
  expect_op([](In x) { return std::vector{cast(x[0], DType::f32), cast(x[1], DType::bf16)}; }, {bf16({5, 2}), {{4}}});
}

TEST_P(Arithmetic, GivesNumPysValues) {
  on_mesh({{"x", 2}}, [](const DeviceMesh& mesh) {
    const DTensor a = counting(mesh, {2, 1, 2}, Shard{0}), b = tensor(mesh, {2, 1}, {1, 4});
    expect_values(a + b, {2, 2, 2}, {1, 2, 4, 5, 3, 4, 6, 7});
    expect_values(a - b, {2, 2, 2}, {-1, 0, -4, -3, 1, 2, -2, -1});
    expect_values(a * b, {2, 2, 2}, {0, 1, 0, 4, 2, 3, 8, 12});
    expect_values(a / b, {2, 2, 2}, {0, 1, 0, 0.25, 2, 3, 0.5, 0.75});
    expect_values(concatenate({2 / b, 2 - b, b - 2, b / 2, -b}, 0), {10, 1}, {2, 0.5, 1, -2, -1, 2, 0.5, 2, -1, -4});
    EXPECT_EQ((sum(b) * cast(b, DType::bf16)).dtype(), DType::bf16);
  });
}

TEST_P(Arithmetic, RefusesShapesAndTypesThatDontFit) {
  on_one_device([](const DeviceMesh& mesh) {
    const DTensor a = counting(mesh, {2, 3});
    EXPECT_TRUE(fails_with({"add", "[2, 3]", "[2]", "broadcast"}, [&] { a + counting(mesh, {2}); }));
    EXPECT_TRUE(fails_with({"multiply", "f32", "bf16", "cast"}, [&] { a* cast(a, DType::bf16); }));
  });
}

TEST_P(Activation, HoldsUnderEverySharding) {
  expect_op([](In x) { return std::vector{relu(x[0]), gelu(x[0]), gelu(x[0], Gelu::tanh)}; }, {{{5, 2}}});
  expect_op([](In x) { return swiglu(x[0], x[1]); }, {{{5, 2}}, {{5, 2}}});
  expect_op([](In x) { return swiglu(x[0], x[0]); }, {{{5, 2}}});
  expect_op([](In x) { return std::vector{softmax(x[0]), softmax(x[0], 0)}; }, {{{2, 2, 5}}});
  expect_op([](In x) { return softmax(gelu(x[0])); }, {bf16({2, 5})});
}

TEST_P(Activation, SoftmaxSurvivesLargeAndMaskedLogits) {
  on_mesh({{"x", 2}}, [](const DeviceMesh& mesh) {
    const DTensor x = tensor(mesh, {2, 3}, {1000, -INFINITY, 1000, 0, std::log(3.0F), -INFINITY}, Shard{1});
    expect_values(softmax(x), {2, 3}, {0.5, 0, 0.5, 0.25, 0.75, 0});
    expect_values(softmax(slice(x, 1, 0, 2), 0), {2, 2}, {1, 0, 0, 1});
  });
}

TEST_P(Reduction, HoldsUnderEverySharding) {
  expect_op([](In x) { return std::vector{sum(x[0]), mean(x[0])}; }, {{{5, 2}}});
  expect_op([](In x) { return std::vector{sum(x[0], {0}), sum(x[0], {1}, true), mean(x[0], {-1})}; }, {{{2, 5, 4}}});
  expect_op([](In x) { return std::vector{sum(x[0], {0, 2}), mean(x[0], {1, 2}, true), sum(x[0], {2, 1, 0})}; },
            {{{2, 5, 4}}});
  expect_op([](In x) { return std::vector{sum(x[0]), mean(x[0], {0})}; }, {bf16({5, 2})});
}

TEST_P(Reduction, MeanDividesByTheGlobalCountAlsoWithAnEmptyShard) {
  on_mesh({{"x", 2}}, [](const DeviceMesh& mesh) {
    EXPECT_EQ(mean(counting(mesh, {3, 4}, Shard{0})).item(), 5.5);
    EXPECT_EQ(mean(counting(mesh, {1, 4}, Shard{0})).item(), 1.5);
    expect_values(mean(counting(mesh, {2, 3, 2}, Shard{1}), {1}, true), {2, 1, 2}, {2, 3, 8, 9});
    expect_values(sum(counting(mesh, {2, 3, 2}, Shard{1}), {0, -1}), {3}, {14, 22, 30});
    EXPECT_TRUE(fails_with({"sum", "no dimension 2"}, [&] { sum(counting(mesh, {2, 3}), {2}); }));
    EXPECT_TRUE(fails_with({"sum", "twice"}, [&] { sum(counting(mesh, {2, 3}), {1, -1}); }));
  });
}

TEST_P(Reduction, ANumberIsAddedToAPartialSumOnce) {
  on_mesh({{"x", 3}}, [](const DeviceMesh& mesh) { EXPECT_EQ((sum(counting(mesh, {10}, Shard{0})) + 10).item(), 55); });
}

TEST_P(Reduction, MeanSquaredErrorIsASumAndACount) {
  expect_op([](In x) { return mse_loss(x[0], x[1]).mean(); }, {{{5, 2}}, {{5, 2}}});
  on_mesh({{"x", 2}}, [](const DeviceMesh& mesh) {
    const Loss loss = mse_loss(tensor(mesh, {3}, {1, 2, 3}, Shard{0}, DType::bf16), tensor(mesh, {3}, {1, 0, 6}));
    EXPECT_EQ(loss.sum.item(), 13);
    EXPECT_EQ(loss.count.item(), 3);
    EXPECT_TRUE(fails_with({"[3]", "[3, 1]"}, [&] { mse_loss(counting(mesh, {3}), counting(mesh, {3, 1})); }));
  });
}

DTensor product_of(In x) { return matmul(x[0], x[1]); }

TEST_P(Matmul, HoldsUnderEveryShardingForMatricesAndStacks) {
  expect_op(product_of, {{{5, 2}}, {{2, 4}}});
  expect_op(product_of, {{{2, 5, 4}}, {{2, 4, 2}}});
  expect_op(product_of, {bf16({2, 2, 4}), bf16({4, 5})});
  expect_op([](In x) { return matmul(x[0], x[0]); }, {{{4, 4}}});
}

TEST_P(Matmul, BroadcastsStacksAndTakesVectors) {
  expect_op(product_of, {{{2, 1, 2, 4}}, {{2, 4, 2}}});
  expect_op(product_of, {{{4}}, {{2, 4, 2}}});
  expect_op(product_of, {{{4}}, {{4}}});
}

TEST_P(Matmul, GivesNumPysValues) {
  on_mesh({{"x", 2}}, [](const DeviceMesh& mesh) {
    const DTensor stack = counting(mesh, {2, 2, 2}, Shard{0}), vector = tensor(mesh, {2}, {1, 10});
    expect_values(matmul(stack, stack), {2, 2, 2}, {2, 3, 6, 11, 46, 55, 66, 79});
    expect_values(matmul(counting(mesh, {1, 2}), stack), {2, 1, 2}, {2, 3, 6, 7});
    expect_values(matmul(stack, vector), {2, 2}, {10, 32, 54, 76});
    expect_values(matmul(vector, stack), {2, 2}, {20, 31, 64, 75});
    EXPECT_TRUE(fails_with({"matmul", "[2, 2, 2]", "[3, 2]"}, [&] { matmul(stack, counting(mesh, {3, 2})); }));
  });
}

}  // namespace
}  // namespace weft::testing
