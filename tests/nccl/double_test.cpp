// The double of NCCL must refuse what can deadlock on hardware, or tests that pass on it mean little.

#include <gtest/gtest.h>

#include "tests/nccl/over_nccl.h"
#include "tests/support/errors.h"
#include "weft/mesh/cuda/nccl_session.h"

namespace weft::testing {

using namespace detail;

namespace {

/// Two ranks start an all-reduce on each of two communicators, and wait for both. With `swapped`, rank 1 changes the
/// order once they are captured, where weft doesn't compare it.
void reduce_on_two_communicators(bool swapped) {
  over_nccl({{"dp", 2}}, [&](const DeviceMesh& mesh) {
    const auto other = mesh.communicator().split(0, mesh.rank(), mesh.deadline());
    const Tensor a = tensor_of(mesh, {1}), b = tensor_of(mesh, {3});
    const Collective sum_a = in_place(Kind::all_reduce, a), sum_b = in_place(Kind::all_reduce, b);
    std::pair first(&mesh.communicator(), &sum_a), second(other.get(), &sum_b);
    const auto replay = mesh.device().make_replay([&] {
      const auto one = first.first->start(*first.second), two = second.first->start(*second.second);
      first.first->wait(one, mesh.deadline());
      second.first->wait(two, mesh.deadline());
    });
    replay();
    if (swapped && mesh.rank() == 1) std::swap(first, second);
    replay();
    EXPECT_EQ(a.values(), Floats{4});
    EXPECT_EQ(b.values(), Floats{12});
  });
}

/// Calls `body` on each of two ranks with a session of its own, to make NCCL's calls directly.
void with_sessions(std::chrono::seconds timeout,
                   const std::function<void(const DeviceMesh&, NcclSession&, const NcclComm&)>& body) {
  ncclUniqueId id;
  ncclGetUniqueId(&id);
  const auto job = std::make_shared<Job>(2);
  over_nccl({{"dp", 2}}, [&](const DeviceMesh& mesh) {
    NcclSession session(mesh.device(), mesh.rank(), job, timeout);
    body(mesh, session, session.connect(id));
  });
}

/// Rank 0 sends two messages and receives one, in one group. Rank 1 receives `before_reply` of them before it replies.
void exchange_messages(int before_reply, std::chrono::seconds timeout) {
  with_sessions(timeout, [&](const DeviceMesh& mesh, NcclSession& session, const NcclComm& comm) {
    const Tensor out = tensor_of(mesh, {7}), in = tensor_of(mesh, {0});
    const auto group = [&](int sends, int receives) {
      session.issue(comm.handle, [&] {
        for (int i = 0; i < sends; ++i) ncclSend(out.data(), 1, ncclFloat32, 1 - mesh.rank(), comm.handle, comm.stream);
        for (int i = 0; i < receives; ++i)
          ncclRecv(in.data(), 1, ncclFloat32, 1 - mesh.rank(), comm.handle, comm.stream);
      });
    };
    mesh.device().synchronize();
    group(1, 1);  // This connects both directions.
    if (mesh.rank() == 0) {
      group(2, 1);
    } else {
      group(0, before_reply);
      group(1, 2 - before_reply);
    }
    session.device().join_communication();
    EXPECT_EQ(in.values(), Floats{7});
  });
}

TEST(NcclDouble, ASecondSendWaitsForTheFirstReceiveOfItsGroup) {
  exchange_messages(1, std::chrono::seconds(20));
  EXPECT_TRUE(fails_with({"timed out"}, [] { exchange_messages(2, std::chrono::seconds(1)); }));
}

TEST(NcclDoubleDeathTest, RanksMustIssueToTwoCommunicatorsInOneOrder) {
  reduce_on_two_communicators(false);
  EXPECT_DEATH(reduce_on_two_communicators(true), "different orders");
}

TEST(NcclDoubleDeathTest, KernelsRunSideBySideOnlyWithImplicitLaunchOrder) {
  const ScopedVariable order("NCCL_LAUNCH_ORDER_IMPLICIT", "0");
  // Only rank 0 issues its kernels, so the first is still running when the second starts.
  const auto overlap = [](const DeviceMesh& mesh, NcclSession& session, const NcclComm& world) {
    const NcclComm other{session.split(world.handle, 0, mesh.rank()).handle,
                         session.device().add_communication_stream()};
    if (mesh.rank() == 1) return;
    const Tensor tensor = tensor_of(mesh, {1});
    for (const NcclComm& comm : {world, other}) {
      session.issue(comm.handle, [&] {
        ncclAllReduce(tensor.data(), tensor.data(), 1, ncclFloat32, ncclSum, comm.handle, comm.stream);
      });
    }
    session.device().join_communication();
    mesh.device().synchronize();
  };
  EXPECT_DEATH(with_sessions(std::chrono::seconds(20), overlap), "without NCCL_LAUNCH_ORDER_IMPLICIT=1");
}

}  // namespace
}  // namespace weft::testing
