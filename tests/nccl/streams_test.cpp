#include <gtest/gtest.h>

#include <atomic>
#include <thread>

#include "tests/cuda_host/streams.h"
#include "tests/nccl/over_nccl.h"
#include "weft/runtime/custom_kernel.h"

namespace weft::testing {
namespace {

using namespace std::chrono_literals;

/// On dp=2,tp=2, a graph starts collectives of `dp_kinds` over dp, then runs an all-reduce over tp, and only then waits
/// for dp. Ranks 2 and 3 don't launch theirs until rank 0 is past its all-reduce, or `patience` runs out. Until then,
/// rank 0's collectives over dp can't finish. Returns whether rank 0 got there first.
bool tp_overtakes(const std::vector<Kind>& dp_kinds, std::chrono::milliseconds patience) {
  std::atomic<int> tp_runs_on_rank_0 = 0;
  std::atomic<bool> overtook = false;
  over_nccl({{"dp", 2}, {"tp", 2}}, [&](const DeviceMesh& mesh) {
    Device& device = mesh.device();
    const DeviceMesh dp = mesh["dp"], tp = mesh["tp"];
    const Tensor input = tensor_of(mesh, pattern(mesh.rank(), 4));
    const Tensor gathered = tensor_of(mesh, Floats(4)), scattered = tensor_of(mesh, Floats(2));
    const Tensor summed = tensor_of(mesh, Floats(4));
    std::vector<Collective> over_dp;
    for (const Kind kind : dp_kinds) {
      const Tensor& output = kind == Kind::all_gather ? gathered : scattered;
      over_dp.push_back({kind, {{input.data(), output.data(), DType::f32, {2, 2}}}});
    }
    const Collective over_tp{Kind::all_reduce, {{input.data(), summed.data(), DType::f32, {4}}}};

    const auto replay = device.make_replay([&] {
      std::vector<Communicator::Ticket> tickets;
      tickets.reserve(over_dp.size());
      for (const Collective& collective : over_dp) tickets.push_back(dp.communicator().start(collective));
      tp.communicator().wait(tp.communicator().start(over_tp), mesh.deadline());
      if (mesh.rank() == 0) cuda_host::enqueue(compute_stream(device), [&] { ++tp_runs_on_rank_0; });
      for (const auto ticket : tickets) dp.communicator().wait(ticket, mesh.deadline());
    });
    replay();
    input.set_values(pattern(mesh.rank(), 4, 1));
    device.synchronize();

    const auto deadline = std::chrono::steady_clock::now() + patience;
    while (dp.rank() == 1 && tp_runs_on_rank_0 < 2 && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(1ms);
    }
    if (mesh.rank() == 2) overtook = tp_runs_on_rank_0 == 2;
    replay();

    EXPECT_EQ(summed.values(), pattern_sum(tp.ranks(), 4, 1));
    Floats expected = pattern(dp.ranks()[0], 2, 1);
    for (const float value : pattern(dp.ranks()[1], 2, 1)) expected.push_back(value);
    EXPECT_EQ(gathered.values(), expected);
    if (dp_kinds.size() > 1) {
      EXPECT_EQ(scattered.values(), pattern_sum(dp.ranks(), 2, 1 + 2 * dp.rank()));
    }
  });
  return overtook;
}

TEST(NcclStreams, ATpCollectiveFinishesWhileADpOneIsOutstanding) { EXPECT_TRUE(tp_overtakes({Kind::all_gather}, 10s)); }

TEST(NcclStreams, ItAlsoOvertakesAGatherThatFollowsAReduceScatter) {
  EXPECT_TRUE(tp_overtakes({Kind::reduce_scatter, Kind::all_gather}, 10s));
}

TEST(NcclStreams, WithoutImplicitLaunchOrderCollectivesTakeTurns) {
  const ScopedVariable order("NCCL_LAUNCH_ORDER_IMPLICIT", "0");
  EXPECT_FALSE(tp_overtakes({Kind::reduce_scatter, Kind::all_gather}, 200ms));
}

TEST(NcclStreams, OutsideAGraphACollectiveStartsOnceAllEarlierOnesHaveFinished) {
  over_nccl({{"dp", 2}, {"tp", 2}}, [](const DeviceMesh& mesh) {
    const DeviceMesh dp = mesh["dp"], tp = mesh["tp"];
    const Tensor first = tensor_of(mesh, {0}), second = tensor_of(mesh, {0});
    const Collective over_dp = in_place(Kind::all_reduce, first);
    for (int step = 0; step < 20; ++step) {
      first.set_values(pattern(mesh.rank(), 1, step));
      const auto ticket = dp.communicator().start(over_dp);
      all_reduce(tp, second);
      EXPECT_EQ(first.values(), pattern_sum(dp.ranks(), 1, step));
      dp.communicator().wait(ticket, mesh.deadline());
    }
  });
}

TEST(NcclStreams, AGraphRunsBehindTheCollectivesThatAreInFlight) {
  over_nccl({{"dp", 2}, {"tp", 2}}, [](const DeviceMesh& mesh) {
    for (const char* axis : {"dp", "tp"}) {
      const DeviceMesh part = mesh[axis];
      Communicator& group = part.communicator();
      const Tensor early = tensor_of(mesh, {0}), replayed = tensor_of(mesh, {0});
      const Collective outside = in_place(Kind::all_reduce, early), inside = in_place(Kind::all_reduce, replayed);
      const auto replay = mesh.device().make_replay([&] { group.wait(group.start(inside), mesh.deadline()); });
      for (int step = 0; step < 8; ++step) {
        early.set_values(pattern(mesh.rank(), 1, step));
        replayed.set_values(Floats{100});
        const auto ticket = group.start(outside);
        replay();
        group.wait(ticket, mesh.deadline());
        EXPECT_EQ(early.values(), pattern_sum(part.ranks(), 1, step));
        EXPECT_EQ(replayed.values(), Floats{200});
      }
    }
  });
}

}  // namespace
}  // namespace weft::testing
