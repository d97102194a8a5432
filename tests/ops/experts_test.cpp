#include <cmath>

#include "tests/ops/op_test.h"
#include "tests/support/values.h"
#include "weft/nn/balance.h"

namespace weft::testing {
namespace {

WEFT_OP_SUITE(ExpertOps);

DTensor run_experts(In in) { return swiglu_experts(in[0], in[1], in[2], {in[3], in[4], in[5]}); }

/// Eight tokens split evenly over two axes of two ranks, which gathers them in another order. Five don't.
std::vector<OpInput> expert_inputs(int64_t tokens, OpInput choices, DType dtype = DType::f32) {
  return {{{tokens, 3}, dtype}, std::move(choices), {{tokens, 2}},
          {{4, 2, 3}, dtype},   {{4, 2, 3}, dtype}, {{4, 3, 2}, dtype}};
}

TEST_P(ExpertOps, HoldInAnyLayout) {
  CheckOptions options = sweep();
  options.most_cases = std::min<int64_t>(options.most_cases, 40);
  expect_op(run_experts, expert_inputs(5, ids({5, 2}, 4)), options);
  expect_op(run_experts, expert_inputs(8, ids({8, 2}, 4), DType::bf16), options);
  // The rank that has the first expert gets every row, which is more than it keeps activations for.
  expect_op(run_experts, expert_inputs(8, ids({8, 2}, 1)), options);
}

/// The same sum from dense products, with every token through every expert.
DTensor run_densely(In in) {
  DTensor total = full_like(in[0], 0);
  for (int64_t expert = 0; expert < in[3].shape()[0]; ++expert) {
    const auto matrix = [&](const DTensor& stack) {
      return reshape(slice(stack, 0, expert, expert + 1), {stack.shape()[1], -1});
    };
    const DTensor hidden = swiglu(linear(in[0], matrix(in[3])), linear(in[0], matrix(in[4])));
    total = total + linear(hidden, matrix(in[5])) * sum(in[2] * (in[1] == expert), {1}, true);
  }
  return total;
}

TEST_P(ExpertOps, EqualDenseProductsWithRepeatedAndAbsentChoices) {
  on_mesh({{"ep", 3}}, [](const DeviceMesh& mesh) {
    const DTensor choices = id_tensor(mesh, {5, 2}, {0, 6, 1, 1, -1, 0, -1, -1, 0, 4});
    const auto results = [&](DTensor (*run)(In)) {
      Draws draws(1);
      std::vector<DTensor> in;
      for (const Shape& shape : {Shape{5, 3}, {5, 2}, {7, 4, 3}, {7, 4, 3}, {7, 3, 4}})
        in.push_back((tensor(mesh, shape, draws.integers(product(shape)), Shard{0}) / 8).detach(true));
      const DTensor out = run({in[0], choices, in[1], in[2], in[3], in[4]});
      sum(out * out).backward();
      std::vector<Floats> all{whole(out)};
      for (const DTensor& input : in) all.push_back(whole(input.grad()));
      return all;
    };
    const std::vector<Floats> actual = results(run_experts), expected = results(run_densely);
    for (size_t i = 0; i < expected.size(); ++i) EXPECT_TRUE(close_to(actual[i], expected[i], 1e-5)) << i;
  });
}

TEST_P(ExpertOps, BalanceIsTakenForEachDocumentAndWeightedByItsTargets) {
  on_mesh({{"x", 2}}, [](const DeviceMesh& mesh) {
    const DTensor probabilities = tensor(mesh, {4, 2}, {0.75, 0.25, 0.5, 0.5, 0.125, 0.875, 1, 0}, Shard{0});
    const DTensor choices = id_tensor(mesh, {4, 1}, {0, 0, 1, 0}), targets = id_tensor(mesh, {1, 4}, {-1, 7, 7, -1});
    // Two documents with a target each, and a token of padding.
    const Balance packed = measure_balance(probabilities, choices,
                                           {.positions = id_tensor(mesh, {1, 4}, {0, 1, 0, 0}), .targets = targets});
    EXPECT_FLOAT_EQ(packed.loss.mean().item(), (2 * 0.625 + 2 * 0.875) / 2);
    EXPECT_FLOAT_EQ(packed.imbalance.mean().item(), 2 / 1.5);
    const Balance stream = measure_balance(probabilities, choices, {.targets = targets});
    EXPECT_FLOAT_EQ(stream.loss.mean().item(), 2 * (0.75 * 2.375 / 4 + 0.25 * 1.625 / 4));
    EXPECT_FLOAT_EQ(stream.imbalance.mean().item(), 3 / 2.0);
  });
}

}  // namespace
}  // namespace weft::testing
