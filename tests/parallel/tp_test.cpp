#include "tests/parallel/llama_run.h"
#include "tests/support/devices.h"
#include "tests/support/errors.h"
#include "weft/nn/materialize.h"
#include "weft/tp/parallelize.h"

namespace weft::testing {
namespace {

WEFT_DEVICE_SUITE(TensorParallel);

TEST_P(TensorParallel, NormWeightsGetWholeGradientsOnEveryRankUnderSequenceParallel) {
  LlamaRun run;
  run.config.layers = 1;
  run.config.qk_norm = true;
  const Outcome outcome = train(run, {{"tp", 2}}, launch_options());
  EXPECT_NE(outcome.state.at("momentum/layers.0.self_attn.k_norm.weight")[0], 0);
  expect_same_as_one_device(outcome, run);
}

TEST_P(TensorParallel, ARowParallelBiasIsAddedOnceAndGetsTheWholeGradient) {
  for (const Placement& output : std::vector<Placement>{Replicate{}, Shard{0}}) {
    on_mesh({{"tp", 2}}, [&](const DeviceMesh& mesh) {
      Linear layer(4, 2, {.bias = true, .deviation = 0});
      parallelize_module(layer, mesh, {{"", RowwiseParallel{.output = output}}});
      materialize(layer, mesh);
      layer.bias.assign(Floats{1, 2});
      const DTensor y = layer(spread(mesh, {4, 4}, counting(16), {Shard{1}}));
      EXPECT_EQ(y.placement("tp"), output);
      EXPECT_EQ(whole(y), (Floats{1, 2, 1, 2, 1, 2, 1, 2}));
      sum(y).backward();
      EXPECT_EQ(layer.bias.grad().to_local().values(), (Floats{4, 4}));
    });
  }
}

TEST_P(TensorParallel, AColumnParallelEmbeddingSplitsTheWidth) {
  on_mesh({{"tp", 2}}, [](const DeviceMesh& mesh) {
    Embedding table(2, 3);
    parallelize_module(table, mesh, {{"", ColwiseParallel{.output = Replicate{}}}});
    materialize(table, mesh);
    table.weight.assign(counting(6));
    EXPECT_EQ(table.weight.master().placement("tp"), Placement{Shard{1}});
    const Tensor ids = Tensor::from_values(mesh.device(), {2}, std::vector{1, 0});
    EXPECT_EQ(table(distribute_tensor(ids, mesh, {Replicate{}})).to_local().values(), (Floats{3, 4, 5, 0, 1, 2}));
  });
}

TEST(TensorParallelProgram, AStepMakesTheLogitsOnceAndOneGemmForQkv) {
  launch({{"dp", 2}, {"tp", 2}}, {.device = DeviceKind::cpu}, [](const DeviceMesh& mesh) {
    LlamaRank rank({}, mesh);
    std::map<std::string, int> counts;
    for (const Instruction& instruction : rank.trainer.segments(rank.batch(0))[0].executable->program()) {
      ++counts[instruction.action.name + " in " + instruction.context.scope];
    }
    EXPECT_EQ(counts["head in lm_head"], 1);
    for (const char* name : {"linear", "linear.grad_input", "linear.grad_weight"}) {
      EXPECT_EQ(counts[name + std::string(" in layers.0.self_attn")], 1) << name;
    }
  });
}

TEST_P(TensorParallel, CutIntoPiecesItMatchesOneDeviceOnUnevenRanks) {
  LlamaRun run{.options = {.async_tp = AsyncTp::always}, .batch = 1, .seq = 7};
  run.config.layers = 1;
  run.config.output_bias = true;
  expect_same_as_one_device(train(run, {{"tp", 3}}, launch_options()), run);
}

TEST(TensorParallelProgram, EveryCollectiveOfABlockRunsBehindAGemm) {
  launch({{"dp", 2}, {"tp", 2}}, {.device = DeviceKind::cpu}, [](const DeviceMesh& mesh) {
    LlamaRank rank({.options = {.async_tp = AsyncTp::always}}, mesh);
    std::map<uint64_t, bool> has_met_a_gemm;
    int hidden = 0;
    for (const Instruction& instruction : rank.trainer.segments(rank.batch(0))[0].executable->program()) {
      for (auto& entry : has_met_a_gemm) entry.second |= instruction.action.flops > 0;
      if (!instruction.action.name.ends_with("(tp)") || !instruction.context.scope.starts_with("layers.1.")) continue;
      bool& met = has_met_a_gemm[instruction.id];
      if (instruction.phase != Instruction::Phase::wait) met = false;
      if (instruction.phase == Instruction::Phase::start) continue;
      EXPECT_TRUE(met) << instruction.action.name << " in " << instruction.context.scope;
      ++hidden;
    }
    EXPECT_EQ(hidden, 10);
  });
}

TEST(TensorParallelErrors, BadPlansAreNamed) {
  launch({{"dp", 1}, {"tp", 2}}, {.device = DeviceKind::cpu}, [](const DeviceMesh& mesh) {
    const auto refused = [&](const ParallelPlan& plan, std::initializer_list<std::string_view> phrases) {
      LlamaConfig config = small_llama();
      config.tie_embeddings = true;
      Llama model(config);
      return fails_with(phrases, [&] { parallelize_module(model, mesh["tp"], plan); });
    };
    EXPECT_TRUE(refused({{"layers.*.up_proj", ColwiseParallel{}}}, {"\"layers.*.up_proj\"", "layers.0.mlp.up_proj"}));
    EXPECT_TRUE(refused({{"layers.*.mlp", ColwiseParallel{}}}, {"layers.0.mlp", "Linear"}));
    EXPECT_TRUE(refused({{"**.up_proj", ColwiseParallel{}}, {"layers.1.mlp.*", RowwiseParallel{}}},
                        {"layers.1.mlp.up_proj", "both"}));
    EXPECT_TRUE(refused({{"embed_tokens", ColwiseParallel{}}, {"lm_head", ColwiseParallel{}}}, {"lm_head", "Tied"}));
    Linear layer(2, 2);
    EXPECT_TRUE(fails_with({"2 axes"}, [&] { parallelize_module(layer, mesh, {}); }));
  });
}

TEST(Patterns, AStarStaysWithinOneNameAndTwoSpanAny) {
  EXPECT_TRUE(path_matches("layers.*.*_proj", "layers.12.up_proj"));
  EXPECT_FALSE(path_matches("layers.*.norm", "layers.0.attention.norm"));
  EXPECT_FALSE(path_matches("layers.*", "layers"));
  EXPECT_TRUE(path_matches("**.bias", "bias"));
  EXPECT_TRUE(path_matches("layers.**.bias", "layers.0.mlp.bias"));
}

}  // namespace
}  // namespace weft::testing
