#include <gmock/gmock.h>

#include "tests/analysis/workloads.h"
#include "tests/support/errors.h"
#include "tests/support/scratch.h"
#include "weft/weft.h"

namespace weft::testing {
namespace {

/// Its activations are large enough to matter beside the allowances.
LlamaRun wide_run(const Choice& choice) {
  LlamaRun run{.plan = {.recompute = choice.recompute}, .batch = choice.batch, .seq = 64};
  run.config.intermediate_size = 1 << 16;
  run.options.micro_batch = choice.micro_batch;
  return run;
}

Workload wide_workload(const Choice& choice) { return blank_workload_of(wide_run(choice)); }

size_t bytes_of_choice(const Choice& choice) {
  return plan_step(choice.mesh, wide_workload(choice)).largest().bytes_with_allowances();
}

Hardware plain_hardware(size_t memory_bytes = SIZE_MAX / 4) {
  return {.name = "a test", .memory_bytes = memory_bytes, .devices_per_host = 2, .f32 = {1e9, 1e9}};
}

TEST(Estimate, AddsCollectivesToKernelsOnACpuAndHidesThemOnAGpu) {
  const Plan plan = plan_step({{"dp", 2}}, wide_workload({.batch = 4}));
  double sent = 0;
  for (const CollectiveTotal& total : plan[0].collectives()) sent += total.bytes;
  Hardware hardware = plain_hardware();
  hardware.within_host.bytes_per_second = 1e9;

  const Estimate in_turn = estimate_step(plan, hardware);
  EXPECT_NEAR(in_turn.compute, plan[0].flops() / 1e9, 1e-9);
  EXPECT_NEAR(in_turn.communication, sent / 1e9, 1e-9);
  hardware.device = DeviceKind::cuda;
  const Estimate overlapped = estimate_step(plan, hardware);
  EXPECT_GT(overlapped.communication, 0);
  EXPECT_LT(overlapped.communication, in_turn.communication / 2);
}

TEST(Estimate, UsesTheNetworkOnlyForAxesThatCrossHosts) {
  Hardware hardware = plain_hardware();
  hardware.between_hosts.bytes_per_second = 1e6;
  const Plan plan = plan_step({{"dp", 2}, {"tp", 2}}, wide_workload({.batch = 4}));
  double over_dp = 0;
  for (const CollectiveTotal& total : plan[0].collectives()) over_dp += total.axes == 1 ? total.bytes : 0;
  EXPECT_NEAR(estimate_step(plan, hardware).communication, over_dp / 1e6, 1e-6);
  hardware.devices_per_host = 4;
  EXPECT_EQ(estimate_step(plan, hardware).communication, 0);
}

TEST(Estimate, GivesEachRankOfAnAllToAllOnlyItsOwnShareOfTheNetwork) {
  Hardware hardware = plain_hardware();
  hardware.between_hosts.bytes_per_second = 1e6;
  const Plan plan = plan_step({{"cp", 4}}, sparse_workload(1, 16));
  // A ring has the adapters of both ranks on a host. In an all-to-all, two of a rank's three peers are on the other.
  double seconds = 0;
  for (const CollectiveTotal& total : plan[0].collectives())
    seconds += total.bytes / 1e6 * (total.kind == "all_to_all" ? 2.0 / 3 : 1.0 / 2);
  EXPECT_NEAR(estimate_step(plan, hardware).communication, seconds, 1e-9);
}

TEST(Search, TakesTheLargestMicroBatchThatFitsAndRecomputesOnlyToGoFurther) {
  const MeshShape mesh{{"dp", 2}};
  const size_t memory = bytes_of_choice({mesh, 16, 2}) + 4096;
  Hardware hardware = plain_hardware(memory);
  EXPECT_EQ(search(wide_workload, {mesh}, 16, hardware).size(), 1U) << "there is no communication to hide";
  hardware.within_host.bytes_per_second = 1e7;
  std::vector<Candidate> found = search(wide_workload, {mesh}, 16, hardware);
  ASSERT_EQ(found.size(), 3U);
  std::ranges::sort(found, {}, [](const Candidate& candidate) { return candidate.choice.recompute; });
  EXPECT_EQ(found[0].choice.recompute, Recompute::none);
  EXPECT_EQ(found[0].choice.micro_batch, 2);
  EXPECT_EQ(found[2].choice.recompute, Recompute::block);
  for (const Candidate& candidate : found) {
    EXPECT_EQ(candidate.bytes, bytes_of_choice(candidate.choice));
    EXPECT_LE(candidate.bytes, memory);
  }

  EXPECT_EQ(search(wide_workload, {mesh}, 8, plain_hardware()).size(), 1U);
  EXPECT_TRUE(search(wide_workload, {mesh}, 8, plain_hardware(1 << 20)).empty());
}

TEST(Search, JudgesALongPipelineByAPartOfItsBatch) {
  const Hardware hardware = plain_hardware();
  const Candidate found = search(wide_workload, {{{"pp", 2}}}, 16, hardware).at(0);
  EXPECT_EQ(found.choice.batch, 16);
  const Plan whole = plan_step(found.choice.mesh, wide_workload(found.choice));
  EXPECT_NEAR(found.seconds / estimate_step(whole, hardware).seconds(), 1, 0.02);
  EXPECT_NEAR(static_cast<double>(found.bytes) / static_cast<double>(whole.largest().bytes_with_allowances()), 1, 0.02);
}

TEST(Search, FindsThePipelineStageThatNeedsMostUnderEitherSchedule) {
  for (const auto schedule : {PipelineSchedule::one_forward_one_backward, PipelineSchedule::gpipe}) {
    const auto workload = [&](const Choice& choice) {
      LlamaRun run = wide_run(choice);
      run.plan.schedule = schedule;
      run.plan.cuts = {"layers.1", "layers.4"};
      run.config.layers = 5;
      return blank_workload_of(run);
    };
    const Candidate found = search(workload, {{{"pp", 3}}}, 6, plain_hardware(), schedule).at(0);
    const Plan whole = plan_step(found.choice.mesh, workload(found.choice));
    EXPECT_EQ(whole.largest().rank, 1);
    EXPECT_NEAR(static_cast<double>(found.bytes) / static_cast<double>(whole.largest().bytes_with_allowances()), 1,
                0.02);
  }
}

TEST(Search, PassesOverAMeshThatTheModelRefusesUnlessItIsTheOnlyOne) {
  const MeshShape too_deep{{"pp", 4}};
  EXPECT_EQ(search(wide_workload, {too_deep, {{"dp", 4}}}, 4, plain_hardware()).size(), 1U);
  EXPECT_TRUE(fails_with({"stages"}, [&] { search(wide_workload, {too_deep}, 4, plain_hardware()); }));
}

TEST(Search, ListsMeshesThatKeepTensorParallelWithinAHost) {
  std::vector<std::string> names;
  for (const MeshShape& mesh : list_meshes(4, 2)) names.push_back(to_string(mesh));
  EXPECT_THAT(names, ::testing::UnorderedElementsAre("dp=4", "replicate=2,dp=2", "replicate=4,dp=1", "pp=2,dp=2",
                                                     "dp=2,tp=2", "replicate=2,dp=1,tp=2", "pp=2,dp=1,tp=2"));
}

TEST(Search, ListsEpOnlyForExpertsAndCpOnlyForLongOrFewSequences) {
  const auto with_axis = [](const char* axis, int devices, const JobShape& job) {
    std::vector<std::string> names;
    for (const MeshShape& mesh : list_meshes(devices, 4, job)) {
      EXPECT_EQ(rank_count(mesh), devices);
      if (std::ranges::count(mesh, axis, &MeshAxis::name) > 0) names.push_back(to_string(mesh));
    }
    return names;
  };
  EXPECT_THAT(with_axis("ep", 8, {.experts = 7}), ::testing::IsSupersetOf({"dp=2,ep=4", "pp=2,dp=1,ep=2,tp=2"}));
  EXPECT_THAT(with_axis("ep", 8, {.experts = 2}), Each(::testing::HasSubstr("ep=2")));
  EXPECT_THAT(with_axis("ep", 8, {.batch = 1, .seq = 1 << 20}), ::testing::IsEmpty());
  EXPECT_THAT(with_axis("cp", 8, {.batch = 8, .seq = 8192, .experts = 7}), ::testing::IsEmpty());
  EXPECT_THAT(with_axis("cp", 4, {.batch = 2, .seq = 64}), ::testing::ElementsAre("dp=2,cp=2"));
  EXPECT_THAT(with_axis("cp", 6, {.batch = 64, .seq = 1 << 20}), ::testing::Contains("dp=1,cp=6"));
  EXPECT_LT(list_meshes(16384, 8, {.batch = 4096, .seq = 1 << 17, .experts = 128}).size(),
            3 * list_meshes(16384, 8).size());
}

TEST(Hardware, ComesFromTheBenchmarksFiles) {
  const Scratch scratch;
  const std::string kernels = scratch.write("kernels.json", R"({"benchmarks": [
      {"name": "gemm_forward/8x8x8/bf16/manual_time", "GFLOP/s": 100, "GB/s": 0},
      {"name": "gemm_weight_gradient/8x8x8/bf16/manual_time", "GFLOP/s": 300, "GB/s": 0},
      {"name": "gemm_forward/8x8x8/bf16/manual_time_stddev", "aggregate_name": "stddev", "GFLOP/s": 1, "GB/s": 0},
      {"name": "thin_gemm_forward/8x16x8/bf16/manual_time", "GFLOP/s": 1, "GB/s": 0},
      {"name": "experts_sort/bf16/manual_time", "GFLOP/s": 0, "GB/s": 1},
      {"name": "copy/bf16/manual_time", "GFLOP/s": 0, "GB/s": 20}]})");
  const std::string collectives = scratch.write("collectives.json", R"({"benchmarks": [
      {"name": "all_gather/dp=2/4096/manual_time", "bytes": 4096, "algbw_GB/s": 2.048, "busbw_GB/s": 1.024},
      {"name": "all_gather/dp=2/1048576/manual_time", "bytes": 1048576, "algbw_GB/s": 10, "busbw_GB/s": 5}]})");
  const Hardware hardware = measured_hardware({kernels, collectives}, DeviceKind::cpu);
  EXPECT_DOUBLE_EQ(hardware.bf16.gemm, 150e9);
  EXPECT_DOUBLE_EQ(hardware.memory_bytes_per_second, 20e9);
  EXPECT_DOUBLE_EQ(hardware.within_host.bytes_per_second, 5e9);
  EXPECT_DOUBLE_EQ(hardware.within_host.latency, 2e-6);

  EXPECT_TRUE(fails_with({"kernels_bench"}, [&] { measured_hardware({collectives}, DeviceKind::cpu); }));
  EXPECT_TRUE(
      fails_with({"other.json"}, [&] { measured_hardware({scratch.write("other.json", "{}")}, DeviceKind::cpu); }));
  EXPECT_TRUE(
      fails_with({"no rate", "f32"}, [&] { estimate_step(plan_step({{"dp", 1}}, workload_of({})), hardware); }));
}

}  // namespace
}  // namespace weft::testing
