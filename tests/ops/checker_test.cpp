#include "tests/ops/op_test.h"
#include "weft/dtensor/custom_op.h"

namespace weft::testing {
namespace {

using Views = std::span<const View>;

/// Each row's dot product with a vector, with a backward that is off by `error`.
CustomOp row_dot(Signature signature = {"t d, d -> t _"}, float error = 0) {
  const auto forward = [](Views v) {
    for (int64_t t = 0; t < v[0].rows; ++t) {
      float total = 0;
      for (int64_t d = 0; d < v[0].cols; ++d) total += read_element(v[0], t, d) * read_element(v[1], 0, d);
      write_element(v[2], t, 0, total);
    }
  };
  const auto backward = [error](Views v) {
    for (int64_t d = 0; d < v[0].cols; ++d) {
      float total = 0;
      for (int64_t t = 0; t < v[0].rows; ++t) {
        write_element(v[3], t, d, read_element(v[2], t, 0) * read_element(v[1], 0, d));
        total += read_element(v[2], t, 0) * read_element(v[0], t, d);
      }
      write_element(v[4], 0, d, total * (1 + error));
    }
  };
  return {"row_dot", std::move(signature), {forward}, {backward}};
}

std::vector<OpInput> row_dot_inputs() { return {{{5, 2}}, {{2}}}; }

TEST(CheckOp, PassesACorrectOpAfterTryingEveryLayout) {
  // A matrix has 4 layouts on one axis and 18 on two; a vector has 3 and 10.
  EXPECT_EQ(check_op(row_dot(), row_dot_inputs()), 4 * 3 + 18 * 10);
  EXPECT_EQ(check_op(row_dot(), {bf16({5, 2}), bf16({2})}, {.most_cases = 20}), 4 * 3 + 20);
}

TEST(CheckOp, FailsABackwardThatIsTwoPercentOff) {
  EXPECT_TRUE(fails_with({"gradient of input 1 at [", "finite differences"},
                         [] { check_op(row_dot({"t d, d -> t _"}, 0.02F), row_dot_inputs()); }));
}

TEST(CheckOp, FailsAnOpWithNoBackward) {
  CustomOp op = row_dot();
  op.backward = {};
  EXPECT_TRUE(fails_with({"gradient of input 0", "is 0,"}, [&] { check_op(op, row_dot_inputs()); }));
}

TEST(CheckOp, FailsAnOpThatClaimsToBeLinearAndNamesTheLayouts) {
  EXPECT_TRUE(
      fails_with({"output 0", "mesh x=3", "input 0: f32[5, 2] with Partial on x", "input 1: f32[2] with Partial on x"},
                 [] { check_op(row_dot({.factors = "t d, d -> t _", .linear = true}), row_dot_inputs()); }));
}

TEST(CheckOp, FailsASignatureThatLetsADimensionBeCutThatMustBeWhole) {
  const auto reverse = [](const View& from, const View& to) {
    for (int64_t i = 0; i < from.cols; ++i) write_element(to, 0, i, read_element(from, 0, from.cols - 1 - i));
  };
  CustomOp op{"reverse", {"d -> d"}, {[&](Views v) { reverse(v[0], v[1]); }}, {[&](Views v) { reverse(v[1], v[2]); }}};
  EXPECT_TRUE(fails_with({"output 0", "input 0: f32[5] with Shard(0"}, [&] { check_op(op, {{{5}}}); }));
  op.signature.whole = "d";
  EXPECT_EQ(check_op(op, {{{5}}}), 3 + 10);
}

TEST(CheckOp, FailsAGradientThatIsWrongOnlyWhenSharded) {
  const auto forgets_the_other_ranks = [](In x) {
    return row_dot({"t d, d -> t _"}, x[0].layout().dims[0].empty() ? 0 : 1)(x);
  };
  EXPECT_TRUE(fails_with({"the gradient", "of input 1", "unsharded", "input 0: f32[5, 2] with Shard(0"},
                         [&] { check_op(forgets_the_other_ranks, row_dot_inputs()); }));
}

TEST(CheckOp, RefusesValuesThatDontFillTheirShape) {
  EXPECT_TRUE(
      fails_with({"2 values", "[3]"}, [] { check_op([](In x) { return x[0]; }, {{{3}, DType::f32, {1, 2}}}); }));
}

TEST(CustomOp, NamesTheBackEndThatItLacks) {
  launch({{"x", 1}}, {.device = DeviceKind::cpu}, [](const DeviceMesh& mesh) {
    EXPECT_TRUE(
        fails_with({"nothing", "no CPU kernel"}, [&] { CustomOp{"nothing", {"d -> d"}}({counting(mesh, {2})}); }));
  });
}

}  // namespace
}  // namespace weft::testing
