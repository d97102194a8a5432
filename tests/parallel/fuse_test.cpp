#include "tests/parallel/llama_run.h"
#include "tests/support/devices.h"

namespace weft::testing {
namespace {

WEFT_DEVICE_SUITE(Fusion);

using Counts = std::map<std::string, int>;

/// Two layers, with an MLP so wide that no padding comes between the shards of gate and up.
LlamaRun fusable(LlamaRun run) {
  run.config.layers = 2;
  run.config.intermediate_size = 24;
  return run;
}

/// How often each fused kernel is in the first program of a step.
Counts fused_kernels(const LlamaRun& run, const MeshShape& shape,
                     const LaunchOptions& options = {.device = DeviceKind::cpu}) {
  Counts counts;
  launch(shape, options, [&](const DeviceMesh& mesh) {
    LlamaRank rank(run, mesh);
    for (const Instruction& instruction : rank.trainer.segments(rank.batch(0))[0].executable->program()) {
      if (mesh.rank() == 0 && instruction.action.name.find('+') != std::string::npos) ++counts[instruction.action.name];
    }
  });
  return counts;
}

void expect_unchanged_by_fusion(LlamaRun run, const MeshShape& shape,
                                const LaunchOptions& options = {.device = DeviceKind::cpu}) {
  run.options.fuse = true;
  Counts counts = fused_kernels(run, shape, options);
  EXPECT_GT(counts["linear+swiglu"] + counts["linear.grad_input+swiglu.backward"], 0) << to_string(shape);
  const Outcome fused = train(run, shape, options);
  run.options.fuse = false;
  EXPECT_TRUE(fused == train(run, shape, options)) << to_string(shape);
}

TEST_P(Fusion, IsTheDefaultOnCuda) {
  EXPECT_EQ(fused_kernels(fusable({}), {{"dp", 1}}, launch_options()).empty(), GetParam().device != DeviceKind::cuda);
}

TEST_P(Fusion, ChangesNoBitAtSizesThatHopperTakes) {
  if (GetParam().linear == LinearKernels::cublas) GTEST_SKIP() << "its algorithm may vary with the result's stride";
  LlamaRun run{.options = {.dtype = DType::bf16, .async_tp = AsyncTp::always}, .batch = 2, .seq = 64};
  run.config = {.vocab_size = 19,
                .hidden_size = 64,
                .intermediate_size = 144,
                .layers = 1,
                .heads = 2,
                .kv_heads = 2,
                .head_dim = 32,
                .init_deviation = 0.1F};
  expect_unchanged_by_fusion(run, {{"dp", 1}}, launch_options());
  expect_unchanged_by_fusion(run, {{"tp", 2}}, launch_options());
}

TEST(FusedProgram, WithoutTensorParallelSwiGluAndTheResidualAreEpilogues) {
  const Counts expected{{"linear+add", 2}, {"linear+swiglu", 2}, {"linear.grad_input+swiglu.backward", 2}};
  EXPECT_EQ(fused_kernels(fusable({.options = {.fuse = true}}), {{"one", 1}}), expected);
  EXPECT_EQ(fused_kernels(fusable({.options = {.fuse = true}}), {{"dp", 2}}), expected);
}

TEST(FusedProgram, UnderTensorParallelEveryPieceHasItsEpilogue) {
  const Counts expected{{"linear+swiglu", 4}, {"linear.grad_input+swiglu.backward", 4}};
  EXPECT_EQ(fused_kernels(fusable({.options = {.async_tp = AsyncTp::always, .fuse = true}}), {{"dp", 2}, {"tp", 2}}),
            expected);
}

TEST(FusedProgram, AnInputGradientWaitsForTheRecomputedGateAndUp) {
  Counts counts =
      fused_kernels(fusable({.plan = {.recompute = Recompute::block}, .options = {.fuse = true}}), {{"dp", 2}});
  EXPECT_EQ(counts["linear+swiglu"], 4);
  EXPECT_EQ(counts["linear.grad_input+swiglu.backward"], 2);
}

TEST(FusedProgram, GivesTheSameBitsOnEveryKindOfMesh) {
  for (const Recompute recompute : {Recompute::none, Recompute::cheap, Recompute::block}) {
    LlamaRun run{.plan = {.recompute = recompute}, .options = {.dtype = DType::bf16, .async_tp = AsyncTp::always}};
    run = fusable(run);
    run.config.qk_norm = run.config.mlp_bias = run.config.output_bias = recompute == Recompute::cheap;
    expect_unchanged_by_fusion(run, {{"dp", 2}});
    expect_unchanged_by_fusion(run, {{recompute == Recompute::none ? "pp" : "dp", 2}, {"tp", 2}});
    if (recompute != Recompute::none) continue;
    // Some ranks have no rows.
    run.batch = 1;
    run.seq = 2;
    expect_unchanged_by_fusion(run, {{"dp", 2}, {"tp", 3}});
  }
}

TEST(FusedProgram, GivesTheSameBitsWithFrozenWeights) {
  for (const char* frozen : {"**.up_proj.weight", "**.down_proj.weight", "layers.0.**"}) {
    expect_unchanged_by_fusion(fusable({.options = {.async_tp = AsyncTp::always}, .frozen = frozen}), {{"tp", 2}});
  }
}

}  // namespace
}  // namespace weft::testing
