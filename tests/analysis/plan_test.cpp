#include <gmock/gmock.h>

#include "tests/analysis/workloads.h"
#include "tests/support/devices.h"
#include "tests/support/errors.h"
#include "weft/weft.h"

namespace weft::testing {
namespace {

using ::testing::ContainsRegex;
using ::testing::HasSubstr;

WEFT_DEVICE_SUITE(PlannedMemory);

/// The same ranks, with the kernels' workspace on another Device, so that this one counts all else.
DeviceMesh without_workspace(const DeviceMesh& mesh) {
  const std::shared_ptr<Device> device = make_cpu_device();
  return {mesh.shape(),
          {.device = device,
           .kernels = {std::make_shared<DeviceMesh>(mesh), &mesh.kernels()},
           .world = mesh.communicator().split(0, mesh.rank(), mesh.deadline()),
           .timeout = std::chrono::minutes(2)}};
}

TEST_P(PlannedMemory, IsWhatEveryRankAllocatesForRandomModelsMeshesAndOptions) {
  const bool on_cpu = GetParam().device == DeviceKind::cpu;
  for_each_draw(on_cpu, [&](const MeshShape& shape, const LlamaRun& run) {
    const Workload workload = blank_workload_of(run);
    const Plan plan = plan_step(shape, workload, {{.device = GetParam().device}});
    EXPECT_EQ(plan.problem, "");
    on_mesh(shape, [&](const DeviceMesh& launched) {
      const DeviceMesh mesh = on_cpu ? without_workspace(launched) : launched;
      workload(mesh, [&](Trainer& trainer, const Batch& batch) {
        trainer.step(batch);
        const MemoryUse& planned = plan[mesh.rank()].memory;
        EXPECT_EQ(planned.arena(), trainer.arena_bytes()) << "rank " << mesh.rank();
        EXPECT_TRUE(!on_cpu || planned.total() == mesh.device().peak_bytes())
            << "rank " << mesh.rank() << ": " << planned.total() << " planned, " << mesh.device().peak_bytes()
            << " real";
      });
    });
  });
}

// On cp=4, every rank has shards of the same shapes, but the middle two read two KV heads.
TEST(Plan, IsExactOverEpAndCpThoughAllTokensChooseTheSameExperts) {
  const Workload workload = sparse_workload(2, 64);
  for (const MeshShape& shape : {MeshShape{{"cp", 4}}, MeshShape{{"ep", 2}, {"cp", 2}}}) {
    const Plan plan = plan_step(shape, workload);
    EXPECT_EQ(plan.problem, "");
    launch(shape, {.device = DeviceKind::cpu}, [&](const DeviceMesh& launched) {
      const DeviceMesh mesh = without_workspace(launched);
      workload(mesh, [&](Trainer& trainer, const Batch& batch) {
        EXPECT_DOUBLE_EQ(trainer.step(batch).metrics["expert_imbalance"], 5.0 / 2);
        EXPECT_EQ(plan[mesh.rank()].memory.total(), mesh.device().peak_bytes()) << "rank " << mesh.rank();
      });
    });
  }
}

TEST(Plan, CountsTheFlopsOfEachTokensOwnExpertsOnAnyMesh) {
  const double weights = 32 * (2 * 96 + 2 * 24 + 5 + 2 * 3 * 16 + 64), attention = 16 * 96;
  for (const MeshShape& shape : {MeshShape{{"dp", 1}}, MeshShape{{"ep", 3}, {"tp", 2}}})
    EXPECT_NEAR(plan_step(shape, sparse_workload(6, 16)).flops() / (6 * 16 * 6 * (weights + attention)), 1, 0.01);
}

/// Every shard of it is a whole number of alignments, on up to four ranks.
LlamaRun even_run() {
  LlamaRun run{.batch = 8, .seq = 16};
  run.config = {.vocab_size = 512,
                .hidden_size = 512,
                .intermediate_size = 1024,
                .layers = 4,
                .heads = 8,
                .kv_heads = 4,
                .head_dim = 64};
  run.options.dtype = DType::bf16;
  return run;
}

TEST(Plan, SortsMemoryByWhatItHolds) {
  const LlamaRun run = even_run();
  const size_t parameters = run.config.parameter_count(), block = (parameters - 2 * 512 * 512 - 512) / 4;
  const MemoryUse alone = plan_step({{"dp", 1}}, blank_workload_of(run)).largest().memory;
  EXPECT_EQ(alone.weights, 6 * parameters);
  EXPECT_EQ(alone.gradients, 4 * parameters);
  EXPECT_EQ(alone.optimizer, 4 * parameters);
  EXPECT_EQ(alone.gathered_weights + alone.unreduced_gradients, 0U);
  EXPECT_LT(alone.inputs, 16'000U);

  const MemoryUse sharded = plan_step({{"dp", 4}}, blank_workload_of(run)).largest().memory;
  EXPECT_EQ(sharded.state(), alone.state() / 4);
  EXPECT_GE(sharded.gathered_weights, 2 * block);
  EXPECT_LE(sharded.gathered_weights, 3 * (2 * block));
  EXPECT_GE(sharded.unreduced_gradients, 4 * block - 8192);
  EXPECT_LE(sharded.unreduced_gradients, 3 * (4 * block));
}

TEST(Plan, CountsTheFlopsAndTrafficOfAllMicroBatches) {
  LlamaRun run = even_run();
  run.options.micro_batch = 1;
  run.plan.reshard_after_forward = false;
  const Plan plan = plan_step({{"dp", 2}}, blank_workload_of(run));

  const double tokens = 8 * 16, matrices = 4 * 512 * (2 * 512 + 2 * 256 + 3 * 1024) + 512 * 512;
  EXPECT_DOUBLE_EQ(plan.flops(), 6 * tokens * (matrices + 4 * 16 * 512));
  std::map<std::string, CollectiveTotal> totals;
  for (const CollectiveTotal& total : plan[1].collectives()) totals[total.kind] = total;
  // In each of four micro-batches, a rank sends its half of the bf16 weights and the other half of the f32 gradients.
  // The embedding stays sharded: 16 ids go instead, and 16 rows in bf16 each way.
  const auto half = static_cast<double>(run.config.parameter_count() - 512 * 512) / 2;
  const double ids = 16 * 4, rows = 16 * 512 * 2;
  EXPECT_DOUBLE_EQ(totals["all_gather"].bytes, 4 * (2 * half + ids + rows) + 4) << "the last 4 are the count";
  EXPECT_DOUBLE_EQ(totals["reduce_scatter"].bytes, 4 * (4 * half + rows));
  EXPECT_EQ(totals["reduce_scatter"].count, 4 * 7);
}

TEST(Plan, RecordsOneRankForEachSetOfShardShapes) {
  EXPECT_EQ(plan_step({{"dp", 2}, {"tp", 2}}, blank_workload_of(even_run())).recorded.size(), 1U);

  LlamaRun run = even_run();
  run.batch = 5;
  const Plan plan = plan_step({{"dp", 4}}, blank_workload_of(run));
  EXPECT_THAT(plan.recording_of, ::testing::ElementsAre(0, 1, 1, 1));
  EXPECT_DOUBLE_EQ(plan[0].flops(), 2 * plan[3].flops());
}

TEST(Plan, NeedsNeitherTheMemoryNorTheGpus) {
  LlamaRun run = even_run();
  run.config.layers = 1;
  run.config.intermediate_size = int64_t{1} << 36;
  run.batch = 512;
  const Plan plan = plan_step({{"dp", 512}, {"tp", 4}}, blank_workload_of(run), {{DeviceKind::cuda}});
  EXPECT_EQ(plan.problem, "");
  EXPECT_GT(plan.largest().memory.weights, size_t{6} * 3 * 512 << 25);
  EXPECT_THAT(to_string(plan), HasSubstr("allowance: NCCL buffers"));
}

TEST(Plan, HidesTheNetworksTrafficBehindWorkThatHasCollectivesOfItsOwn) {
  LlamaRun run{.options = {.dtype = DType::bf16}, .batch = 32, .seq = 8192};
  run.config = open_llama("llama3-8b").config;
  const Plan plan = plan_step({{"dp", 8}, {"tp", 8}}, blank_workload_of(run), {{DeviceKind::cuda}});
  Hardware hardware = *hardware_preset("h100");
  const double seconds = estimate_step(plan, hardware).seconds();
  hardware.between_hosts.bytes_per_second = INFINITY;
  const double ideal = estimate_step(plan, hardware).seconds();
  EXPECT_GT(seconds, ideal);
  EXPECT_LT(seconds, 1.08 * ideal);
}

TEST(Plan, OnGpusABlocksGatherHasEqualCountsThoughItsShardsAreUneven) {
  LlamaRun run{.batch = 24, .seq = 16};
  run.config = open_llama("llama3-8b").config;
  run.config.layers = 1;
  const RankPlan plan = plan_rank({{"dp", 24}}, 23, blank_workload_of(run), {DeviceKind::cuda});
  const Instruction& gather = *std::ranges::find(*plan.programs[0].instructions, "layers.0",
                                                 [](const Instruction& each) { return each.context.scope; });
  EXPECT_THAT(gather.communication()->description,
              ::testing::MatchesRegex("all_gather of (24 x [0-9]+ f32,? ){8}for \"layers.0\""));
}

TEST(Plan, ListsEachCollectiveWithItsSourceLine) {
  const std::string text = list_programs(plan_rank({{"tp", 2}}, 1, blank_workload_of({}), {}));
  EXPECT_THAT(text,
              ContainsRegex("reduce_scatter\\(tp\\) +layers.1.mlp.down_proj +[0-9]+ B  models/llama.cpp:[0-9]+\n"));
  EXPECT_THAT(text, ContainsRegex("all_reduce\\(tp\\) +optimizer +4 B  train/optimizer.cpp:[0-9]+\n"));
}

/// A Llama whose loss function first calls `extra`.
Workload with_extra_work(const std::function<void(const DeviceMesh&, const Tensor&)>& extra) {
  return [extra](const DeviceMesh& mesh, const StepFunction& step) {
    Llama model(small_llama());
    const Tensor scratch = Tensor::zeros(mesh.device(), {4}, DType::f32);
    Trainer trainer(model, mesh, Sgd{}, [&](const Batch& batch) {
      extra(mesh, scratch);
      return model.loss(batch.tokens, batch.targets);
    });
    step(trainer, zero_batch(data_mesh(mesh), 2, 4));
  };
}

TEST(Plan, FindsARankWithACollectiveOfItsOwn) {
  const Workload workload = with_extra_work([](const DeviceMesh& mesh, const Tensor& scratch) {
    if (mesh.rank() == 3) emit_collective(mesh["tp"], Collective::Kind::all_reduce, {{{scratch, scratch, {4}}}});
  });
  const Plan plan = plan_step({{"dp", 2}, {"tp", 2}}, workload, {.every_rank = true});
  EXPECT_THAT(plan.problem, ContainsRegex("over tp=2: rank 2 has .* but rank 3 has `all_reduce of 4 f32"));
  EXPECT_THAT(to_string(plan), HasSubstr("can't run"));
}

TEST(Plan, FindsSendsThatWouldDeadlock) {
  const Workload workload = with_extra_work([](const DeviceMesh& mesh, const Tensor& scratch) {
    emit_collective(mesh, Collective::Kind::send, {{{scratch, {}, {4}}}}, 1 - mesh.rank());
    emit_collective(mesh, Collective::Kind::receive, {{{{}, scratch, {4}}}}, 1 - mesh.rank());
  });
  EXPECT_THAT(plan_step({{"pp", 2}}, workload, {.every_rank = true}).problem, HasSubstr("deadlock"));
}

TEST(Plan, APipelineHasTheBubbleOfItsSchedule) {
  LlamaRun run = even_run();
  run.config.vocab_size = 2;
  run.options.micro_batch = 1;
  const Plan plan = plan_step({{"pp", 4}}, blank_workload_of(run));
  EXPECT_EQ(plan.problem, "");
  EXPECT_EQ(plan.stages().size(), 4U);
  EXPECT_NEAR(bubble_share(plan), 3.0 / (8 + 3), 0.002);
  EXPECT_EQ(bubble_share(plan_step({{"dp", 2}}, blank_workload_of(run))), 0);
}

TEST(Plan, ALongPipelineIsWorkedOutFromAFewMicroBatchesToTheByte) {
  struct Case {
    MeshShape mesh;
    int64_t batch, micro_batch;
    Recompute recompute;
    bool reduces_every_micro_batch;
  };
  for (const auto& [mesh, batch, micro_batch, recompute, reduces_every_micro_batch] :
       {Case{{{"pp", 3}}, 35, 2, Recompute::none, true},
        Case{{{"pp", 2}, {"dp", 2}}, 31, 1, Recompute::block, false}}) {
    LlamaRun run{.plan = {.recompute = recompute}, .batch = batch, .seq = 48};
    run.config.layers = 3;
    run.config.tie_embeddings = reduces_every_micro_batch;
    run.options.micro_batch = micro_batch;
    run.options.reduce_every_micro_batch = reduces_every_micro_batch;
    const Plan brief = plan_step(mesh, blank_workload_of(run), {{DeviceKind::cuda}});
    const Plan full = plan_step(mesh, blank_workload_of(run), {{DeviceKind::cuda}, false, /*every_micro_batch=*/true});
    EXPECT_GT(brief[0].micro_batches_left_out, 0);
    EXPECT_EQ(to_string(brief), to_string(full));
    for (int rank = 0; rank < rank_count(mesh); ++rank) {
      EXPECT_EQ(brief[rank].memory.arena(), full[rank].memory.arena());
      EXPECT_EQ(brief[rank].memory.total(), full[rank].memory.total());
    }
    // The rates are as small as the model, so that compute outweighs the links' latency as it does in a real run.
    Hardware hardware = *hardware_preset("a100");
    hardware.f32 = {1e9, 1e9};
    EXPECT_NEAR(estimate_step(brief, hardware).seconds() / estimate_step(full, hardware).seconds(), 1, 0.02);
  }
}

TEST(Plan, OnlyGPipeRecordsMoreForMoreMicroBatches) {
  const auto plan_of = [](int64_t batch, PipelineSchedule schedule) {
    LlamaRun run{.plan = {.schedule = schedule}, .batch = batch};
    run.options.micro_batch = 1;
    return plan_rank({{"pp", 2}}, 0, blank_workload_of(run), {});
  };
  const PipelineSchedule usual = PipelineSchedule::one_forward_one_backward;
  EXPECT_EQ(plan_of(100'000, usual).programs[0].instructions->size(),
            plan_of(20, usual).programs[0].instructions->size());
  EXPECT_EQ(plan_of(20, PipelineSchedule::gpipe).micro_batches_left_out, 0);
}

TEST(Plan, RefusesAWorkloadThatTakesNoStepAndARankOutsideTheMesh) {
  const Workload idle = [](const DeviceMesh& /*mesh*/, const StepFunction& /*step*/) {};
  EXPECT_TRUE(fails_with({"without calling"}, [&] { plan_step({{"dp", 2}}, idle); }));
  EXPECT_TRUE(fails_with({"no rank 2"}, [&] { plan_rank({{"dp", 2}}, 2, idle, {}); }));
}

}  // namespace
}  // namespace weft::testing
