#include <gtest/gtest.h>

#include "tests/cuda_host/nccl_log.h"
#include "tests/nccl/over_nccl.h"
#include "tests/parallel/llama_run.h"

namespace weft::testing {
namespace {

using NcclKind = cuda_host::NcclCall::Kind;

/// The groups in rank 0's graphs, which hold a step's collectives and nothing else.
std::vector<cuda_host::NcclLog::Group> groups_of_a_step(const MeshShape& shape) {
  const LlamaRun run{.steps = 3};
  const EmulatedGpus gpus(rank_count(shape));
  cuda_host::NcclLog log;
  expect_same_as_one_device(train(run, shape, on_gpus()), run);
  std::erase_if(log.groups, [](const auto& group) { return group.gpu != 0 || !group.captured; });
  return log.groups;
}

ptrdiff_t groups_with(const std::vector<cuda_host::NcclLog::Group>& groups, NcclKind kind) {
  return std::ranges::count_if(groups, [&](const auto& group) { return group.count(kind) > 0; });
}

TEST(NcclCalls, FsdpTakesNoBroadcastOrReduceWhetherOrNotItsShardsAreEven) {
  const auto even = groups_of_a_step({{"dp", 2}});
  for (const auto& groups : {even, groups_of_a_step({{"dp", 3}}), groups_of_a_step({{"dp", 5}})}) {
    EXPECT_EQ(groups_with(groups, NcclKind::broadcast), 0);
    EXPECT_EQ(groups_with(groups, NcclKind::reduce), 0);
    EXPECT_GT(groups_with(groups, NcclKind::all_gather), 0);
    EXPECT_EQ(groups_with(groups, NcclKind::all_gather), groups_with(even, NcclKind::all_gather));
    EXPECT_EQ(groups_with(groups, NcclKind::reduce_scatter), groups_with(even, NcclKind::reduce_scatter));
  }
}

}  // namespace
}  // namespace weft::testing
