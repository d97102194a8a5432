#include <latch>
#include <thread>

#include "tests/mesh/exchange.h"
#include "tests/mesh/transports.h"
#include "tests/support/errors.h"
#include "weft/runtime/executable.h"
#include "weft/runtime/scope_exit.h"

namespace weft::testing {

using namespace detail;

namespace {

void all_reduce_zeros(const DeviceMesh& mesh, int64_t count = 8, DType dtype = DType::f32) {
  all_reduce(mesh, Tensor::zeros(mesh.device(), {count}, dtype));
}

TEST_P(Communicators, DifferentCountsAreAnErrorNamingBothSides) {
  EXPECT_TRUE(fails_with({"rank 0 started all_reduce of 8 f32", "rank 1 started all_reduce of 6 f32"}, [] {
    run(2, [](const DeviceMesh& mesh) { all_reduce_zeros(mesh, mesh.rank() == 0 ? 8 : 6); });
  }));
}

TEST_P(Communicators, DifferentTypesAreAnErrorNamingRanksOfTheWholeMesh) {
  EXPECT_TRUE(fails_with({"rank 1 started all_reduce of 8 f32", "rank 3 started all_reduce of 8 bf16"}, [] {
    run({{"dp", 2}, {"tp", 2}},
        [](const DeviceMesh& mesh) { all_reduce_zeros(mesh["dp"], 8, mesh.rank() == 3 ? DType::bf16 : DType::f32); });
  }));
}

TEST_P(Communicators, DifferentKindsAreAnErrorNamingBothSides) {
  EXPECT_TRUE(fails_with({"rank 0 started all_reduce", "rank 1 started broadcast"}, [] {
    run(2, [](const DeviceMesh& mesh) {
      const Tensor tensor = tensor_of(mesh, Floats(8));
      emit_one(mesh, mesh.rank() == 0 ? Kind::all_reduce : Kind::broadcast, {tensor, tensor, {8}});
    });
  }));
}

TEST_P(Communicators, LikeCollectivesInAnotherOrderAreAnErrorNamingTheirLabels) {
  EXPECT_TRUE(fails_with({"rank 0", "\"blocks.0\"", "rank 1", "\"blocks.1\""}, [] {
    run(2, [](const DeviceMesh& mesh) {
      for (const int block : {mesh.rank(), 1 - mesh.rank()}) {
        const ContextGuard scope(mesh.device().recorder(), "blocks." + std::to_string(block));
        all_reduce_zeros(mesh);
      }
    });
  }));
}

TEST_P(Communicators, AReceiveOfAnotherSizeIsAnErrorNamingBothSides) {
  EXPECT_TRUE(fails_with({"rank 0 started send of 8 f32", "rank 1 started receive of 6 f32"}, [] {
    run(2, [](const DeviceMesh& mesh) {
      const Tensor tensor = tensor_of(mesh, Floats(8));
      if (mesh.rank() == 0) return emit_one(mesh, Kind::send, {tensor, {}, {8}}, 1);
      emit_one(mesh, Kind::receive, {{}, tensor, {6}}, 0);
    });
  }));
}

TEST_P(Communicators, AnExceptionOnOneRankEndsThemAllWithItsMessage) {
  EXPECT_TRUE(fails_with({"the disk is full"}, [] {
    run({{"dp", 2}, {"tp", 2}}, [](const DeviceMesh& mesh) {
      for (int step = 0;; ++step) {
        if (mesh.rank() == 3 && step == 2) fail("the disk is full");
        all_reduce_zeros(mesh["dp"]);
        all_reduce_zeros(mesh["tp"]);
      }
    });
  }));
}

TEST_P(Communicators, ARankThatReturnsEarlyIsNamed) {
  EXPECT_TRUE(fails_with({"rank 1 has returned", "all_reduce of 8 f32"}, [] {
    run(3, [](const DeviceMesh& mesh) {
      if (mesh.rank() != 1) all_reduce_zeros(mesh);
    });
  }));
}

TEST_P(Communicators, ARankThatReplaysFewerStepsIsNamed) {
  const auto body = [](const DeviceMesh& mesh) {
    const Tensor tensor = tensor_of(mesh, Floats(8));
    Executable step(mesh.device(), mesh.device().recorder().record([&] { all_reduce(mesh, tensor); }));
    for (int i = 0; i < 4 - mesh.rank(); ++i) step.run();
  };
  EXPECT_TRUE(fails_with({"rank 1 has returned"}, [&] { run(2, body, Seconds(2)); }));
}

/// Calls `stalled` on rank 0 while rank 1 sits still, until that throws.
void while_the_peer_stalls(const DeviceMesh& mesh, std::latch& thrown, const std::function<void()>& stalled) {
  if (mesh.rank() == 1) return thrown.wait();
  const ScopeExit release([&] { thrown.count_down(); });
  stalled();
}

TEST_P(Communicators, ATimeoutNamesWhoIsMissing) {
  std::latch thrown(1);
  const auto body = [&](const DeviceMesh& mesh) {
    while_the_peer_stalls(mesh, thrown, [&] { all_reduce_zeros(mesh); });
  };
  EXPECT_TRUE(
      fails_with({"rank 0 timed out waiting for rank 1", "all_reduce of 8 f32"}, [&] { run(2, body, Seconds(1)); }));
}

TEST_P(Communicators, TheTimeoutHoldsBehindReplays) {
  std::latch thrown(1);
  const auto body = [&](const DeviceMesh& mesh) {
    const Tensor tensor = tensor_of(mesh, Floats(8));
    Executable step(mesh.device(), mesh.device().recorder().record([&] { all_reduce(mesh, tensor); }));
    for (int i = 0; i < 3; ++i) step.run();
    mesh.device().synchronize();
    while_the_peer_stalls(mesh, thrown, [&] {
      while (true) step.run();
    });
  };
  EXPECT_TRUE(fails_with({"rank 0 timed out"}, [&] { run(2, body, Seconds(1)); }));
}

/// Rank 2 throws with a collective in flight, and frees its operand. Rank 3 waits for that collective either after
/// the memory has gone, or just before the throw, when on a GPU the work has yet to run.
struct UnwindingRace {
  void run_rank(const DeviceMesh& mesh) {
    const ScopeExit linger([&] {
      if (mesh.rank() != 2 || peer_is_early) return;
      turn.count_down();
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
    });
    Device& device = mesh.device();
    int step = 0;
    const auto trip = [&](std::span<const View> /*views*/) {
      if (step != failing_step) return;
      if (mesh.rank() == (peer_is_early ? 2 : 3)) turn.wait();
      if (mesh.rank() == 2) fail("a kernel failed");
    };
    const Tensor tensor = tensor_of(mesh, Floats(100));
    Executable program(device, device.recorder().record([&] {
      {
        const ContextGuard late(device.recorder(), Overlap::defer);
        all_reduce(mesh["tp"], tensor);
      }
      device.recorder().emit({"trip", trip}, {});
    }));
    for (;; ++step) {
      program.run();
      if (mesh.rank() == 3 && step == failing_step && peer_is_early) turn.count_down();
    }
  }

  bool peer_is_early;
  int failing_step;
  std::latch turn{1};
};

TEST_P(Communicators, AnErrorBetweenAStartAndItsWaitFreesNothingThatPeersUse) {
  for (int trial = 0; trial < 10; ++trial) {
    UnwindingRace race{.peer_is_early = trial >= 2, .failing_step = trial % 2};
    EXPECT_TRUE(fails_with({"a kernel failed"},
                           [&] { run({{"dp", 2}, {"tp", 2}}, [&](const DeviceMesh& mesh) { race.run_rank(mesh); }); }));
  }
}

TEST_P(Communicators, CountsAndPeersThatMakeNoSenseAreRefused) {
  const auto refuses = [](std::string_view phrase, Kind kind, const std::vector<int64_t>& counts, int peer = 0) {
    return fails_with({phrase}, [&] {
      run(2, [&](const DeviceMesh& mesh) {
        const Tensor tensor = tensor_of(mesh, Floats(4));
        emit_one(mesh, kind, {tensor, tensor, counts}, peer);
      });
    });
  };
  EXPECT_TRUE(refuses("takes 2 counts", Kind::all_gather, {4}));
  EXPECT_TRUE(refuses("none negative", Kind::all_reduce, {-1}));
  EXPECT_TRUE(refuses("no rank 2", Kind::broadcast, {4}, 2));
  EXPECT_TRUE(refuses("output of at least 6 elements", Kind::all_gather, {3, 3}));
}

}  // namespace
}  // namespace weft::testing
