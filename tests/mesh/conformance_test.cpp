#include <algorithm>
#include <latch>
#include <random>

#include "tests/mesh/exchange.h"
#include "tests/mesh/transports.h"
#include "weft/runtime/executable.h"

namespace weft::testing {

using namespace detail;

namespace {

using Counts = std::vector<int64_t>;

int64_t total(const Counts& counts, size_t first_n) {
  return std::accumulate(counts.begin(), counts.begin() + first_n, int64_t{0});
}

/// Equal, uneven, partly empty and wholly empty pieces.
std::vector<Counts> splits_of(int size) {
  std::vector<Counts> splits = {{9, 9, 9, 9}, {7, 1, 20, 3}, {0, 5, 0, 2}, {0, 0, 0, 0}};
  for (Counts& counts : splits) counts.resize(size);
  return splits;
}

/// A rank's input, and the output that it should get.
struct Case {
  Counts counts;
  Floats input, expected;
};

/// Runs all the cases, in both types, as one collective.
void expect_cases(const DeviceMesh& mesh, Kind kind, const std::vector<Case>& cases, int peer = 0) {
  std::vector<TensorTransfer> transfers;
  for (const auto& [counts, input, expected] : cases) {
    for (const DType dtype : {DType::f32, DType::bf16}) {
      transfers.push_back(
          {tensor_of(mesh, input, dtype), tensor_of(mesh, Floats(expected.size() + 1, -1), dtype), counts});
    }
  }
  emit_collective(mesh, kind, transfers, peer);
  for (size_t i = 0; i < transfers.size(); ++i) {
    Floats expected = cases[i / 2].expected;
    expected.push_back(-1);  // What follows the output is left alone.
    EXPECT_EQ(transfers[i].output.values(), expected) << "rank " << mesh.rank() << ", transfer " << i;
    EXPECT_EQ(transfers[i].input.values(), cases[i / 2].input);
  }
}

void append(Floats& to, const Floats& more) { to.insert(to.end(), more.begin(), more.end()); }

TEST_P(Communicators, AllGatherJoinsPiecesOfAnySizeInRankOrder) {
  for (const int size : {1, 2, 3, 4}) {
    run(size, [&](const DeviceMesh& mesh) {
      std::vector<Case> cases;
      for (const Counts& counts : splits_of(size)) {
        cases.push_back({counts, pattern(mesh.rank(), counts[mesh.rank()])});
        for (int rank = 0; rank < size; ++rank) append(cases.back().expected, pattern(rank, counts[rank]));
      }
      expect_cases(mesh, Kind::all_gather, cases);
    });
  }
}

TEST_P(Communicators, ReduceScatterGivesEachRankTheSumOfItsPiece) {
  for (const int size : {1, 2, 3, 4}) {
    run(size, [&](const DeviceMesh& mesh) {
      std::vector<Case> cases;
      for (const Counts& counts : splits_of(size)) {
        cases.push_back({counts, pattern(mesh.rank(), total(counts, size)),
                         pattern_sum(mesh.ranks(), counts[mesh.rank()], total(counts, mesh.rank()))});
      }
      expect_cases(mesh, Kind::reduce_scatter, cases);
    });
  }
}

TEST_P(Communicators, AllReduceAndBroadcastReachEveryRank) {
  for (const int size : {1, 2, 3}) {
    run(size, [&](const DeviceMesh& mesh) {
      std::vector<Case> sums, copies;
      for (const int64_t count : {0, 1, 1031}) {
        sums.push_back({{count}, pattern(mesh.rank(), count), pattern_sum(mesh.ranks(), count)});
        copies.push_back({{count}, pattern(mesh.rank(), count), pattern(size - 1, count)});
      }
      expect_cases(mesh, Kind::all_reduce, sums);
      expect_cases(mesh, Kind::broadcast, copies, size - 1);
    });
  }
}

TEST_P(Communicators, AllToAllDeliversEachPairsPiece) {
  run(3, [](const DeviceMesh& mesh) {
    std::vector<Case> cases;
    for (const Counts& counts : {Counts(9, 4), Counts{1, 2, 3, 0, 0, 5, 7, 4, 0}}) {
      const auto row = [&](int from) { return Counts(&counts[from * 3], &counts[from * 3] + 3); };
      const int me = mesh.rank();
      cases.push_back({counts, pattern(me, total(row(me), 3))});
      for (int from = 0; from < 3; ++from) {
        append(cases.back().expected, pattern(from, row(from)[me], total(row(from), me)));
      }
    }
    expect_cases(mesh, Kind::all_to_all, cases);
  });
}

TEST_P(Communicators, LargeBuffersAreSummedAndBroadcastInPlace) {
  constexpr int64_t kCount = 150'001;
  const Floats sum = pattern_sum({0, 1, 2}, kCount), original = pattern(1, kCount);
  run(3, [&](const DeviceMesh& mesh) {
    const Floats mine = pattern(mesh.rank(), kCount);
    const Tensor summed = tensor_of(mesh, mine), copied = tensor_of(mesh, mine);
    all_reduce(mesh, summed);
    emit_one(mesh, Kind::broadcast, {copied, copied, {kCount}}, 1);
    EXPECT_TRUE(summed.values() == sum);
    EXPECT_TRUE(copied.values() == original);
  });
}

TEST_P(Communicators, IntegersAreMovedBitForBit) {
  run(2, [](const DeviceMesh& mesh) {
    const Tensor input = Tensor::from_values(mesh.device(), {1}, std::vector<int32_t>{-1 - mesh.rank()});
    const Tensor output = Tensor::zeros(mesh.device(), {2}, DType::i32);
    emit_one(mesh, Kind::all_gather, {input, output, {1, 1}});
    EXPECT_EQ(output.values(), (Floats{-1, -2}));
  });
}

TEST_P(Communicators, SumsRunInRankOrderAndAreRoundedOnce) {
  if (!GetParam().sums_in_fp32) GTEST_SKIP() << "this back end rounds at each hop";
  run(3, [](const DeviceMesh& mesh) {
    const Tensor rounded = tensor_of(mesh, {Floats{256, 1, 1}[mesh.rank()]}, DType::bf16);
    const Tensor ordered = tensor_of(mesh, {Floats{1e8F, -1e8F, 1}[mesh.rank()]});
    all_reduce(mesh, rounded);
    all_reduce(mesh, ordered);
    EXPECT_EQ(rounded.values(), Floats{258});
    EXPECT_EQ(ordered.values(), Floats{1});
  });
}

TEST_P(Communicators, TicketsAreWaitedForInAnyOrder) {
  run(3, [](const DeviceMesh& mesh) {
    constexpr int kCount = 12;
    std::vector<Tensor> tensors;
    std::vector<Collective> collectives(kCount);
    std::vector<Communicator::Ticket> tickets;
    for (int i = 0; i < kCount; ++i) {
      tensors.push_back(tensor_of(mesh, pattern(mesh.rank(), 8, i)));
      collectives[i] = in_place(Kind::all_reduce, tensors[i]);
      tickets.push_back(mesh.communicator().start(collectives[i]));
    }
    std::ranges::shuffle(tickets, std::minstd_rand(mesh.rank() + 1));
    for (const auto ticket : tickets) mesh.communicator().wait(ticket, mesh.deadline());
    for (int i = 0; i < kCount; ++i) EXPECT_EQ(tensors[i].values(), pattern_sum(mesh.ranks(), 8, i));
  });
}

TEST_P(Communicators, AWaitNeedsPeersOnlyToHaveStarted) {
  std::latch first_is_done(1);
  run(3, [&](const DeviceMesh& mesh) {
    const Tensor tensor = tensor_of(mesh, pattern(mesh.rank(), 8));
    const Collective collective = in_place(Kind::all_reduce, tensor);
    const auto ticket = mesh.communicator().start(collective);
    if (mesh.rank() > 0) first_is_done.wait();
    mesh.communicator().wait(ticket, mesh.deadline());
    EXPECT_EQ(tensor.values(), pattern_sum(mesh.ranks(), 8));
    if (mesh.rank() == 0) first_is_done.count_down();
  });
}

TEST_P(Communicators, AStartNeedsNoPeer) {
  if (!GetParam().starts_alone) GTEST_SKIP() << "this back end meets its peers at the start";
  std::latch first_has_started(1);
  run(2, [&](const DeviceMesh& mesh) {
    const Tensor tensor = tensor_of(mesh, {1});
    const Collective collective = in_place(Kind::all_reduce, tensor);
    if (mesh.rank() == 1) first_has_started.wait();
    const auto ticket = mesh.communicator().start(collective);
    if (mesh.rank() == 0) first_has_started.count_down();
    mesh.communicator().wait(ticket, mesh.deadline());
    EXPECT_EQ(tensor.values(), Floats{2});
  });
}

TEST_P(Communicators, ReceivesMatchSendsInOrderAndInvolveNoOtherRank) {
  run(3, [](const DeviceMesh& mesh) {
    const ContextGuard scope(mesh.device().recorder(), "stage " + std::to_string(mesh.rank()));
    for (int64_t count = 0; count < 4; ++count) {
      const Tensor tensor = tensor_of(mesh, pattern(mesh.rank(), count, count));
      if (mesh.rank() == 2) emit_one(mesh, Kind::send, {tensor, {}, {count}}, 0);
      if (mesh.rank() != 0) continue;
      emit_one(mesh, Kind::receive, {{}, tensor, {count}}, 2);
      EXPECT_EQ(tensor.values(), pattern(2, count, count));
    }
  });
}

TEST_P(Communicators, EveryRankMaySendBeforeItReceives) {
  for (const int size : {2, 4}) {
    run(size, [&](const DeviceMesh& mesh) {
      const int next = (mesh.rank() + 1) % size, previous = (mesh.rank() + size - 1) % size;
      const Tensor outgoing = tensor_of(mesh, pattern(mesh.rank(), 50)), incoming = tensor_of(mesh, Floats(50));
      const Collective send = in_place(Kind::send, outgoing, next);
      const Collective receive = in_place(Kind::receive, incoming, previous);
      Communicator& group = mesh.communicator();
      for (const auto ticket : {group.start(send), group.start(receive)}) group.wait(ticket, mesh.deadline());
      EXPECT_EQ(incoming.values(), pattern(previous, 50));
    });
  }
}

TEST_P(Communicators, SplitGroupsByColorAndOrdersByKey) {
  run(4, [](const DeviceMesh& mesh) {
    const int me = mesh.rank();
    const auto group = mesh.communicator().split(me == 1 ? 7 : 3, me == 3 ? -1 : 0, mesh.deadline());
    EXPECT_EQ(group->size(), me == 1 ? 1 : 3);
    EXPECT_EQ(group->rank(), (std::vector{1, 0, 2, 0}[me]));
    const Tensor tensor = tensor_of(mesh, pattern(me, 4));
    const Collective collective = in_place(Kind::broadcast, tensor, 0);
    group->wait(group->start(collective), mesh.deadline());
    EXPECT_EQ(tensor.values(), pattern(me == 1 ? 1 : 3, 4));
  });
}

// Nothing waits on the host between the replays, so only events keep each rank's copies and collectives in order.
TEST_P(Communicators, ReplaysOverlapCollectivesOfTwoAxesWithOtherWork) {
  run({{"dp", 2}, {"tp", 2}}, [](const DeviceMesh& mesh) {
    constexpr int64_t kCount = 6, kSteps = 12;
    Device& device = mesh.device();
    const DeviceMesh dp = mesh["dp"], tp = mesh["tp"];
    const Tensor input = tensor_of(mesh, Floats(kCount)), output = tensor_of(mesh, Floats(kCount));
    Executable step(device, device.recorder().record([&] {
      const auto temporary = [&](int64_t count) { return Tensor::empty(device, {count}, DType::f32); };
      const Tensor shard = temporary(kCount), whole = temporary(2 * kCount), piece = temporary(kCount);
      emit_copy(input, shard);
      emit_copy(input, piece);
      {
        const ContextGuard early(device.recorder(), Overlap::prefetch);
        emit_one(dp, Kind::all_gather, {shard, whole, {kCount, kCount}});
      }
      all_reduce(tp, whole);
      {
        const ContextGuard late(device.recorder(), Overlap::defer);
        emit_one(dp, Kind::reduce_scatter, {whole, piece, {kCount, kCount}});
        emit_copy(piece, output);
      }
      all_reduce(tp, shard);
      emit_copy(shard, input);
    }));
    step.bind(device.allocate(step.arena_bytes()), /*poison=*/true);

    const Tensor history = Tensor::zeros(device, {kSteps, kCount}, DType::f32);
    Floats expected;
    for (int64_t i = 0; i < kSteps; ++i) {
      input.set_values(pattern(mesh.rank(), kCount, i));
      step.run();
      emit_copy(output, history.slice({i, i + 1}));
      for (const float value : pattern_sum(tp.ranks(), kCount, i)) expected.push_back(2 * value);
    }
    EXPECT_EQ(history.values(), expected);
    EXPECT_EQ(input.values(), pattern_sum(tp.ranks(), kCount, kSteps - 1));
  });
}

}  // namespace
}  // namespace weft::testing
