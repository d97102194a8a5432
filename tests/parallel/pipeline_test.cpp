#include "tests/parallel/llama_run.h"
#include "tests/support/devices.h"
#include "tests/support/errors.h"
#include "weft/pipeline/balance.h"

namespace weft::testing {

using namespace detail;

namespace {

WEFT_DEVICE_SUITE(Pipeline);

TEST_P(Pipeline, MatchesOneDeviceTiedOrNotUnderBothSchedules) {
  for (const bool tied : {false, true}) {
    LlamaRun run{.batch = 5, .steps = 3};
    run.config.layers = 4;
    run.config.tie_embeddings = tied;
    run.plan.schedule = tied ? PipelineSchedule::one_forward_one_backward : PipelineSchedule::gpipe;
    expect_same_as_one_device(train(run, {{"pp", 3}}, launch_options()), run);
  }
}

TEST(PipelineStages, HoldOnlyTheirOwnWeightsAndATiedOneBelongsToTheFirst) {
  launch({{"pp", 2}}, {.device = DeviceKind::cpu}, [](const DeviceMesh& mesh) {
    LlamaRun run{.plan = {.cuts = {"layers.1"}}};
    run.config.tie_embeddings = true;
    const LlamaRank rank(run, mesh);
    for (const auto& [name, weight] : rank.model.state_dict()) {
      const bool on_first = name.starts_with("embed_tokens") || name.starts_with("layers.0");
      EXPECT_EQ(weight.to_local().size() > 0, on_first == (mesh.rank() == 0)) << name;
    }
  });
}

TEST(PipelineStages, MayBeginAtTheFusedHead) {
  const LlamaRun run{.plan = {.cuts = {"lm_head"}}};
  expect_same_as_one_device(train(run, {{"pp", 2}, {"dp", 2}}), run);
}

TEST(PipelineStages, AreBalancedCountingTheHead) {
  EXPECT_EQ(balance(std::vector<double>{1, 1, 1, 1, 1, 1}, 3), (std::vector<size_t>{0, 2, 4}));
  EXPECT_EQ(balance(std::vector<double>{1, 1, 1, 1, 1, 3}, 2), (std::vector<size_t>{0, 4}));
  EXPECT_EQ(balance(std::vector<double>{9, 1, 1, 1, 1}, 3), (std::vector<size_t>{0, 1, 3}));
  launch({{"pp", 2}}, {.device = DeviceKind::cpu}, [](const DeviceMesh& mesh) {
    LlamaRun run;
    run.config.layers = 6;
    run.config.vocab_size = 200;  // A head as costly as two blocks.
    const LlamaRank rank(run, mesh);
    const auto here = [](const LlamaBlock& block) {
      return block.input_layernorm.weight.master().to_local().size() > 0;
    };
    EXPECT_EQ(std::ranges::count_if(rank.model.layers, here), mesh.rank() == 0 ? 4 : 2);
  });
}

TEST(PipelineSchedules, OneForwardOneBackwardNeedsNoMoreMemoryForMoreMicroBatches) {
  launch({{"pp", 3}}, {.device = DeviceKind::cpu}, [](const DeviceMesh& mesh) {
    const auto live_bytes = [&](PipelineSchedule schedule, int64_t micro_batches) {
      LlamaRank rank({.plan = {.schedule = schedule}, .options = {.micro_batch = 1}, .batch = micro_batches, .seq = 64},
                     mesh);
      const MemoryPlan plan = plan_memory(rank.trainer.segments(rank.batch(0))[0].executable->program());
      EXPECT_LE(plan.bytes, plan.live_bytes * 5 / 4);
      return plan.live_bytes;
    };
    const auto one_by_one = PipelineSchedule::one_forward_one_backward;
    EXPECT_EQ(live_bytes(one_by_one, 24), live_bytes(one_by_one, 6));
    EXPECT_GT(live_bytes(PipelineSchedule::gpipe, 24), 3 * live_bytes(PipelineSchedule::gpipe, 6));
  });
}

TEST(PipelineSchedules, PassTheTrainersCheckThatTheyCannotDeadlockEvenWhereSendsBlock) {
  for (const auto schedule : {PipelineSchedule::gpipe, PipelineSchedule::one_forward_one_backward}) {
    for (const int64_t batch : {2, 12}) {
      launch({{"pp", 4}, {"dp", 2}}, {.device = DeviceKind::cpu}, [&](const DeviceMesh& mesh) {
        LlamaRun run{.plan = {.schedule = schedule}, .batch = batch};
        run.config.layers = 4;
        run.config.tie_embeddings = true;
        LlamaRank rank(run, mesh);
        EXPECT_EQ(std::ssize(rank.trainer.segments(rank.batch(0))[0].inputs), batch / 2);
      });
    }
  }
}

TEST(PipelineErrors, StagesThatExpectDifferentLayoutsAtACutAreRefused) {
  launch({{"pp", 2}, {"x", 2}}, {.device = DeviceKind::cpu}, [](const DeviceMesh& mesh) {
    LlamaRank rank({.plan = {.cuts = {"layers.1"}}}, mesh);
    rank.model.layers[1].add_hook([&](const DTensor& x, const Module::Forward& forward) {
      return forward(x.redistribute(mesh["x"], {Shard{mesh["pp"].rank()}}));
    });
    EXPECT_TRUE(fails_with({"sends f32[6, 12] with Shard(0) on x", "expects f32[6, 12] with Shard(1) on x"},
                           [&] { rank.trainer.step(rank.batch(0)); }));
  });
}

TEST(PipelineErrors, BadCutsAndDirectCallsAreNamed) {
  launch({{"pp", 4}}, {.device = DeviceKind::cpu}, [](const DeviceMesh& mesh) {
    const auto cut_at = [&](const std::vector<std::string>& cuts) {
      return [=] { LlamaRank({.plan = {.cuts = cuts}}, mesh); };
    };
    EXPECT_TRUE(fails_with({"4 stages", "matches 3"}, cut_at({})));
    EXPECT_TRUE(fails_with({"3 cuts", "got 1"}, cut_at({"layers.1"})));
    EXPECT_TRUE(fails_with({"\"layers.7\""}, cut_at({"layers.0", "layers.1", "layers.7"})));
    EXPECT_TRUE(fails_with({"\"layers.2\"", "twice"}, cut_at({"layers.0", "layers.2", "layers.2"})));
    LlamaRank disordered({.plan = {.cuts = {"layers.0", "layers.2", "layers.1"}}}, mesh);
    EXPECT_TRUE(
        fails_with({"as the model runs", "in \"layers.2"}, [&] { disordered.trainer.step(disordered.batch(0)); }));
    const LlamaRank rank({.plan = {.cuts = {"layers.0", "layers.1", "norm"}}}, mesh);
    EXPECT_TRUE(fails_with({"pipeline"}, [&] { rank.model(rank.batch(0).tokens); }));
  });
}

}  // namespace
}  // namespace weft::testing
