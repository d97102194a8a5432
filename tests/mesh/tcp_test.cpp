#include <netinet/in.h>

#include <barrier>
#include <csignal>
#include <latch>
#include <sstream>
#include <thread>

#include "tests/mesh/exchange.h"
#include "tests/mesh/transports.h"
#include "tests/support/allocations.h"
#include "tests/support/errors.h"
#include "weft/mesh/tcp/connect_peers.h"
#include "weft/mesh/tcp/socket.h"
#include "weft/mesh/tcp/tcp_communicator.h"
#include "weft/runtime/executable.h"

namespace weft::testing {

using namespace detail;

namespace {

/// The ranks are threads, so that tests can see them all, but their data goes through sockets.
void run_over_tcp(const MeshShape& shape, Seconds timeout, const RankBody& body) {
  const int size = rank_count(shape);
  const auto job = std::make_shared<Job>(size);
  std::vector<std::string> addresses(size);
  std::barrier all_written(size);
  const auto run_rank = [&](int rank) {
    const auto share = [&](const std::string& own) {
      addresses[rank] = own;
      all_written.arrive_and_wait();
      return addresses;
    };
    DeviceMesh mesh;
    try {
      const Deadline deadline = deadline_after(Seconds(120));
      const auto device = make_cpu_device();
      auto sockets = process::connect_peers(*job, rank, "127.0.0.1", share, deadline);
      mesh = DeviceMesh(shape, {device, make_kernels(*device, {.threads = 1}),
                                process::make_tcp_communicator(*device, job, rank, std::move(sockets)), timeout});
      body(mesh);
      job->mark_returned(rank);
    } catch (...) {
      job->record_error(std::current_exception());
    }
  };
  std::vector<std::jthread> threads(size);
  for (int rank = 0; rank < size; ++rank) threads[rank] = std::jthread(run_rank, rank);
  threads.clear();
  job->rethrow();
}

INSTANTIATE_TEST_SUITE_P(Sockets, Communicators, ::testing::Values(Transport{"tcp", run_over_tcp}),
                         ::testing::PrintToStringParamName());

void over_tcp(int size, const RankBody& body) { run_over_tcp({{"dp", size}}, Seconds(120), body); }

/// Enough for an all-reduce to take two rounds.
constexpr int64_t kTwoRoundCount = 40'000;

TEST(Tcp, NoThreadAllocatesOrIsStartedAfterTheFirstReplay) {
  std::vector<int64_t> counts;
  counts.reserve(2);
  std::barrier count_allocations(3, [&]() noexcept { counts.push_back(allocations_of_all_threads()); });
  over_tcp(3, [&](const DeviceMesh& mesh) {
    const Tensor piece = tensor_of(mesh, Floats(4)), whole = tensor_of(mesh, Floats(12));
    const Tensor other = tensor_of(mesh, Floats(12)), large = tensor_of(mesh, Floats(kTwoRoundCount));
    Executable step(mesh.device(), mesh.device().recorder().record([&] {
      const ContextGuard scope(mesh.device().recorder(), "a label too long to fit inside a string");
      {
        const ContextGuard late(mesh.device().recorder(), Overlap::defer);
        all_reduce(mesh, large);
      }
      emit_one(mesh, Kind::all_gather, {piece, whole, {4, 4, 4}});
      emit_one(mesh, Kind::all_to_all, {whole, other, std::vector<int64_t>(9, 4)});
      emit_one(mesh, Kind::reduce_scatter, {other, piece, {4, 4, 4}});
      emit_one(mesh, Kind::broadcast, {piece, piece, {4}}, 2);
      all_reduce(mesh, piece);
      if (mesh.rank() == 0) emit_one(mesh, Kind::send, {piece, {}, {4}}, 1);
      if (mesh.rank() == 1) emit_one(mesh, Kind::receive, {{}, piece, {4}}, 0);
    }));
    step.run();
    count_allocations.arrive_and_wait();
    for (int i = 0; i < 50; ++i) step.run();
    count_allocations.arrive_and_wait();
  });
  ASSERT_EQ(counts.size(), 2);
  EXPECT_GT(counts[0], 0);
  EXPECT_EQ(counts[1], counts[0]);
}

TEST(Tcp, BothRoundsOfAnAllReduceRunWhilePeersAreBusy) {
  std::latch first_is_done(1);
  over_tcp(3, [&](const DeviceMesh& mesh) {
    const Tensor tensor = tensor_of(mesh, pattern(mesh.rank(), kTwoRoundCount));
    const Collective collective = in_place(Kind::all_reduce, tensor);
    const auto ticket = mesh.communicator().start(collective);
    if (mesh.rank() > 0) first_is_done.wait();
    mesh.communicator().wait(ticket, mesh.deadline());
    EXPECT_TRUE(tensor.values() == pattern_sum(mesh.ranks(), kTwoRoundCount));
    if (mesh.rank() == 0) first_is_done.count_down();
  });
}

// 1,200 buffers are more than one system call takes, and their 10 MB are more than a socket holds.
TEST(Tcp, ManyBuffersCrossInBothDirectionsAtOnce) {
  constexpr int64_t kBuffers = 1200, kCount = 2111;
  const Floats inputs[] = {pattern(0, kBuffers * kCount), pattern(1, kBuffers * kCount)};
  over_tcp(2, [&](const DeviceMesh& mesh) {
    const Tensor input = tensor_of(mesh, inputs[mesh.rank()]);
    const Tensor output = Tensor::zeros(mesh.device(), input.shape(), DType::f32);
    Collective swap{.kind = Kind::all_to_all};
    for (int64_t offset = 0; offset < 4 * input.size(); offset += 4 * kCount) {
      swap.transfers.push_back({input.data() + offset, output.data() + offset, DType::f32, {0, kCount, kCount, 0}});
    }
    mesh.communicator().wait(mesh.communicator().start(swap), mesh.deadline());
    EXPECT_TRUE(output.values() == inputs[1 - mesh.rank()]);
  });
}

TEST(Tcp, ASendThatHasNoReceiveYetHoldsUpNoOtherCollective) {
  over_tcp(2, [](const DeviceMesh& mesh) {
    Communicator& ranks = mesh.communicator();
    const Tensor message = tensor_of(mesh, pattern(mesh.rank(), 300)), sum = tensor_of(mesh, {1});
    std::vector<Collective> parts;
    parts.reserve(message.size());
    for (int64_t i = 0; i < message.size(); ++i) {
      parts.push_back(
          in_place(mesh.rank() == 0 ? Kind::send : Kind::receive, message.slice({i, i + 1}), 1 - mesh.rank()));
    }
    if (mesh.rank() == 1) all_reduce(mesh, sum);
    std::vector<Communicator::Ticket> tickets(parts.size());
    for (size_t i = 0; i < parts.size(); ++i) tickets[i] = ranks.start(parts[i]);
    if (mesh.rank() == 0) all_reduce(mesh, sum);
    for (const auto ticket : tickets) ranks.wait(ticket, mesh.deadline());
    EXPECT_EQ(sum.values(), Floats{2});
    EXPECT_EQ(message.values(), pattern(0, 300));
  });
}

// Only one of a rank's threads can drive its transport, and it must serve the other's collectives too.
TEST(Tcp, TwoThreadsOfARankMayWaitAtOnce) {
  over_tcp(2, [](const DeviceMesh& mesh) {
    const std::array groups{mesh.communicator().split(0, mesh.rank(), mesh.deadline()),
                            mesh.communicator().split(0, mesh.rank(), mesh.deadline())};
    const auto sum_often = [&](Communicator& group) {
      for (int i = 0; i < 200; ++i) {
        auto value = static_cast<float>(i + mesh.rank());
        const Collective sum{Kind::all_reduce, {{&value, &value, DType::f32, {1}}}};
        group.wait(group.start(sum), mesh.deadline());
        EXPECT_EQ(value, 2 * i + 1);
      }
    };
    // Rank 1 takes the groups in turn, so one of rank 0's threads waits through all of the other's work.
    if (mesh.rank() == 1) {
      for (const auto& group : groups) sum_often(*group);
    } else {
      const std::jthread second(sum_often, std::ref(*groups[1]));
      sum_often(*groups[0]);
    }
  });
}

TEST(Tcp, WritingToAPeerThatHasGoneIsAnErrorThoughSigpipeIsNotIgnored) {
  const auto outer = std::signal(SIGPIPE, SIG_DFL);
  const auto body = [](const DeviceMesh& mesh) {
    if (mesh.rank() == 1) return;
    const Tensor tensor = tensor_of(mesh, {1});
    const Collective collective = in_place(Kind::send, tensor, 1);
    // The first write to a closed connection succeeds, and only a later one would raise the signal.
    for (int i = 0; i < 5; ++i) {
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
      mesh.communicator().start(collective);
    }
    mesh.communicator().wait(0, mesh.deadline());
  };
  EXPECT_TRUE(fails_with({"rank 1 has returned"}, [&] { over_tcp(2, body); }));
  EXPECT_EQ(std::signal(SIGPIPE, outer), SIG_DFL);
}

TEST(Tcp, StrayConnectionsAreNeitherTakenForPeersNorWaitedFor) {
  const Job job(2);
  const Deadline deadline = deadline_after(Seconds(60));
  std::optional<process::Socket> silent, wrong_token;
  std::vector<process::Descriptor> second;
  const auto share = [&](const std::string& invitation) {
    std::string host;
    int port = 0;
    std::istringstream(invitation) >> host >> port;
    silent.emplace(process::Address(host, port), deadline);
    const int64_t introduction[] = {/*token=*/7, /*rank=*/1};
    wrong_token.emplace(process::Address(host, port), deadline);
    wrong_token->write({reinterpret_cast<const char*>(introduction), sizeof introduction}, deadline);
    EXPECT_THROW(wrong_token->read(1, deadline), std::system_error);

    const std::vector<std::string> all{invitation, ""};
    second =
        process::connect_peers(job, 1, host, [&](const std::string& /*own*/) { return std::vector(all); }, deadline);
    return std::vector(all);
  };
  const std::vector<process::Descriptor> first = process::connect_peers(job, 0, "127.0.0.1", share, deadline);
  sockaddr_in peer{};
  socklen_t size = sizeof peer;
  ASSERT_EQ(getpeername(first[1].get(), reinterpret_cast<sockaddr*>(&peer), &size), 0);
  EXPECT_EQ(ntohs(peer.sin_port), process::Address::of(second[0]).port());
}

TEST(Tcp, ARankThatNeverConnectsIsNamed) {
  const auto share = [](const std::string& own) { return std::vector<std::string>(3, own); };
  EXPECT_TRUE(fails_with({"rank 0 timed out waiting for ranks 1, 2 in connecting"}, [&] {
    process::connect_peers(Job(3), 0, "127.0.0.1", share, deadline_after(Seconds(0.05)));
  }));
}

}  // namespace
}  // namespace weft::testing
