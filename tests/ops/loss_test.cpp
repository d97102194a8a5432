// Losses for each token, and the head's skipping of unlabelled ones.

#include "tests/ops/op_test.h"
#include "weft/dtensor/emit.h"
#include "weft/runtime/executable.h"

namespace weft::testing {
namespace {

WEFT_OP_SUITE(TokenLossOp);

TEST_P(TokenLossOp, HoldsUnderEveryShardingWithAnyGradient) {
  const OpInput targets{{2, 3}, DType::i32, {3, kIgnoredTarget, 0, -1, 3, 2}};
  expect_op([](In x) { return linear_cross_entropy_per_token(x[0], x[1], x[2]); }, {{{6, 2}}, {{4, 2}}, targets});
  expect_op([](In x) { return cross_entropy_per_token(x[0], x[1]); }, {{{2, 3, 4}}, targets});
}

TEST_P(TokenLossOp, IsMinusTheLogProbabilityAndNeverReadsAnIgnoredRow) {
  on_mesh({{"tp", 2}}, [](const DeviceMesh& mesh) {
    const DTensor x = tensor(mesh, {3, 1}, {std::log(2.0F), NAN, 0}).detach(true);
    const DTensor weight = counting(mesh, {3, 1}, Shard{0}).detach(true);
    const DTensor targets = id_tensor(mesh, {1, 3}, {2, kIgnoredTarget, 0});
    const Floats expected{std::log(7.0F / 4), 0, std::log(3.0F)};
    expect_values(cross_entropy_per_token(linear(x, weight), targets), {1, 3}, expected);

    const DTensor losses = linear_cross_entropy_per_token(x, weight, targets);
    expect_values(losses, {1, 3}, expected);
    losses.backward(tensor(mesh, {1, 3}, {7, NAN, -2}));
    expect_values(x.grad(), {3, 1}, {-4, 0, -2});
    expect_values(weight.grad() / std::log(2.0F), {3, 1}, {1, 2, -3});
  });
}

int gemms_in(const Program& program) {
  return static_cast<int>(std::ranges::count_if(program, &Instruction::is_product));
}

TEST_P(TokenLossOp, OneRecordingServesAnyNumberOfLabelledTokens) {
  const int64_t rows = on_cpu() ? 1100 : 4200;
  on_mesh({{"tp", 2}}, [&](const DeviceMesh& mesh) {
    const DTensor inputs = counting(mesh, {rows, 2}) / static_cast<float>(rows);
    const DTensor weights = counting(mesh, {3, 2}, Shard{0}) / 4, scales = counting(mesh, {rows}) / 1e6F;
    const DTensor targets = id_tensor(mesh, {rows}, std::vector<int32_t>(rows));
    const auto results = [&](bool fused) {
      const DTensor x = inputs.detach(true), weight = weights.detach(true);
      const DTensor losses = fused ? linear_cross_entropy_per_token(x, weight, targets)
                                   : cross_entropy_per_token(linear(x, weight), targets);
      sum(losses * scales).backward();
      return concatenate({losses, flatten(weight.grad()), flatten(x.grad()) * 100}, 0);
    };
    const Tensor replayed = Tensor::zeros(mesh.device(), {3 * rows + 6}, DType::f32);
    detail::Executable program(mesh.device(), mesh.device().recorder().record([&] {
      emit_copy(mesh, results(true).full_tensor(), write_to(replayed));
    }));
    EXPECT_EQ(gemms_in(program.program()), 3 * (on_cpu() ? 3 : 2)) << "each chunk's logits are made once";
    program.bind(mesh.device().allocate(program.arena_bytes()), /*poison=*/true);

    for (const int tenths : {0, 10, 3, 0}) {
      std::vector<int32_t> classes(rows);
      for (int row = 0; row < rows; ++row) classes[row] = row * 7 % 10 < tenths ? row % 3 : kIgnoredTarget;
      targets.to_local().set_values(classes);
      program.run();
      EXPECT_THAT(replayed.values(),
                  ::testing::Pointwise(::testing::FloatNear(1e-5F), results(false).full_tensor().values()));
    }
  });
}

TEST_P(TokenLossOp, AFrozenHeadHasNoGemmForItsWeight) {
  on_one_device([](const DeviceMesh& mesh) {
    const DTensor x = counting(mesh, {2, 2}), weight = counting(mesh, {3, 2}), targets = id_tensor(mesh, {2}, {0, 1});
    const auto gemms = [&](bool trains) {
      return gemms_in(mesh.device().recorder().record(
          [&] { linear_cross_entropy(x.detach(true), weight.detach(trains), targets).sum.backward(); }));
    };
    EXPECT_EQ(gemms(true), 3);
    EXPECT_EQ(gemms(false), 2);
  });
}

}  // namespace
}  // namespace weft::testing
