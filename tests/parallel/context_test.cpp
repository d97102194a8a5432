// Context parallelism: the tokens of a sample are split, and attention trades them for heads.

#include <gmock/gmock.h>

#include "tests/analysis/workloads.h"
#include "tests/support/devices.h"
#include "tests/support/errors.h"
#include "weft/weft.h"

namespace weft::testing {
namespace {

WEFT_DEVICE_SUITE(LongContext);

LlamaRun one_long_sample() {
  LlamaRun run{.batch = 1, .seq = 33};
  run.config.layers = 1;
  run.config.heads = 9;
  run.config.kv_heads = 3;
  return run;
}

Program program_of(const LlamaRun& run, const MeshShape& mesh, int rank) {
  return *plan_rank(mesh, rank, blank_workload_of(run), {}).programs[0].instructions;
}

TEST_P(LongContext, RanksThatShareAKvHeadAddUpItsGradientUnderEachKindOfRecompute) {
  LlamaRun run = one_long_sample();
  run.seq = 7;
  run.documents = true;
  for (const Recompute recompute : {Recompute::none, Recompute::cheap, Recompute::block}) {
    run.plan.recompute = recompute;
    expect_same_as_one_device(train(run, {{"cp", 2}}, launch_options()), run);
  }
}

TEST_P(LongContext, ARankMayHaveNoHeadOrNoToken) {
  LlamaRun run = one_long_sample();
  run.seq = 3;
  run.config.heads = 2;
  run.config.kv_heads = 1;
  expect_same_as_one_device(train(run, {{"cp", 4}}, launch_options()), run);
}

TEST(LongContextOnCpu, NineHeadsAndThreeKvHeadsComposeWithEveryAxis) {
  LlamaRun run = one_long_sample();
  run.batch = 3;
  run.config.layers = 2;
  run.config.windows = {0, 5};
  run.options.async_tp = AsyncTp::always;
  for (const char* mesh : {"dp=2,cp=2,tp=2", "pp=2,cp=2", "replicate=2,cp=3", "cp=2,tp=3"}) {
    SCOPED_TRACE(mesh);
    run.documents = !run.documents;
    expect_same_as_one_device(train(run, parse_mesh_shape(mesh)), run);
  }
}

TEST(LongContextOnCpu, ARankReceivesOnlyTheKvHeadsThatItReads) {
  const LlamaRun run = one_long_sample();
  std::vector<int64_t> heads, kv_heads;
  for (int rank = 0; rank < 4; ++rank) {
    for (const Instruction& instruction : program_of(run, {{"cp", 4}}, rank)) {
      if (instruction.action.name != "attention") continue;
      EXPECT_EQ(instruction.uses[1].view.rows, run.seq);
      heads.push_back(instruction.uses[0].view.cols / run.config.head_dim);
      kv_heads.push_back(instruction.uses[1].view.cols / run.config.head_dim);
    }
  }
  EXPECT_THAT(heads, ::testing::ElementsAre(3, 2, 2, 2));
  EXPECT_THAT(kv_heads, ::testing::ElementsAre(1, 1, 2, 1));
}

TEST(LongContextOnCpu, AttentionTakesFourExchangesOrNoneAndFsdpOneCollectiveOverBothAxes) {
  const auto collectives_in_a_block = [](int64_t batch) {
    LlamaRun run = one_long_sample();
    run.batch = batch;
    std::map<std::string, int> counts;
    for (const Instruction& instruction : program_of(run, {{"dp", 2}, {"cp", 2}}, 0)) {
      if (instruction.asynchronous() && instruction.phase != Instruction::Phase::wait &&
          instruction.context.scope.starts_with("layers.0")) {
        ++counts[instruction.action.name];
      }
    }
    return counts;
  };
  std::map<std::string, int> expected{{"all_gather(dp,cp)", 1}, {"reduce_scatter(dp,cp)", 1}};
  EXPECT_EQ(collectives_in_a_block(4), expected) << "each rank has a whole sample";
  expected["all_to_all(cp)"] = 4;
  EXPECT_EQ(collectives_in_a_block(2), expected);
}

TEST(LongContextOnCpu, ActivationsFallInProportionToTheRanks) {
  LlamaRun run{.batch = 1, .seq = 1 << 15};
  run.config.heads = 16;
  run.config.kv_heads = 8;
  run.config.layers = 2;
  const auto activations = [&](int ranks) {
    return static_cast<double>(plan_rank({{"cp", ranks}}, 0, blank_workload_of(run), {}).memory.activations);
  };
  EXPECT_NEAR(activations(2) / activations(8), 4, 0.1);
}

/// A model of a user's own: it has no Embedding, attends both ways, rotates by itself and has dropout.
struct Denoiser : Layer<Denoiser> {
  static constexpr int64_t kSeq = 5, kFeatures = 3, kHeadDim = 4;
  Linear in{kFeatures, 3 * kHeadDim, {.deviation = 0.5F}}, out{3 * kHeadDim, kFeatures, {.deviation = 0.5F}};
  Linear key{3 * kHeadDim, kHeadDim, {.deviation = 0.5F}};
  Rope rope{kHeadDim, 100};

  Denoiser() { register_modules({{"in", in}, {"key", key}, {"out", out}}); }
  DTensor forward(const DTensor& signal) const {
    const DTensor x = dropout(in(reshape(signal, {-1, kFeatures})), 0.25F), k = key(x);
    const DTensor mixed = attention(rotate(x, rope, kSeq), rotate(k, rope, kSeq), k,
                                    {.seq = kSeq, .head_dim = kHeadDim, .causal = false});
    return reshape(out(x + mixed), signal.shape());
  }
};

Floats denoise_on(const MeshShape& shape, const LaunchOptions& options) {
  Floats results;
  launch(shape, options, [&](const DeviceMesh& mesh) {
    Denoiser model;
    parallelize_module(model, mesh["cp"], {{"in", ContextParallel{}}});
    fully_shard(model, mesh.flatten("dp_cp"));
    Trainer trainer(model, mesh, Sgd{.lr = 0.01},
                    [&](const Batch& batch) { return mse_loss(model(batch["signal"]), batch["signal"]); });
    const Floats signal = Draws(1).integers(3 * Denoiser::kSeq * Denoiser::kFeatures);
    const Batch batch = global_batch(mesh["dp"], {{"signal", {Denoiser::kSeq, Denoiser::kFeatures}, signal}});
    for (int step = 0; step < 2; ++step) {
      const StepResult result = trainer.step(batch);
      if (mesh.rank() > 0) continue;
      results.insert(results.end(), {static_cast<float>(result.loss), static_cast<float>(result.grad_norm)});
    }
  });
  return results;
}

TEST_P(LongContext, OneStyleServesAModelOfYourOwn) {
  const Floats expected = denoise_on({{"dp", 1}, {"cp", 1}}, {.device = DeviceKind::cpu});
  EXPECT_TRUE(close_to(denoise_on({{"dp", 2}, {"cp", 2}}, launch_options()), expected, 2e-5));
}

TEST(LongContextOnCpu, IdsThatKeepTheirSamplesApartAreRefusedWithTheWayOut) {
  launch({{"cp", 2}}, {.device = DeviceKind::cpu}, [](const DeviceMesh& mesh) {
    Embedding table(4, 2);
    parallelize_module(table, mesh, {{"", ContextParallel{}}});
    materialize(table, mesh);
    EXPECT_TRUE(fails_with({"[2, 3]", "flatten"}, [&] { table(zero_batch(mesh, 2, 3).tokens); }));
  });
}

}  // namespace
}  // namespace weft::testing
