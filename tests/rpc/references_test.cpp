#include <algorithm>

#include "tests/rpc/workers.h"
#include "weft/rpc/agent.h"

namespace weft::rpc {
namespace {

struct Counter {
  int increase(int by) { return value += by; }
  int value = 0;
};

const Function increase("increase", &Counter::increase);
const Function make_counter("make_counter", [](int start) {
  check(start >= 0, "no counter starts at {}.", start);
  return Counter{start};
});
const Function keep("keep", [](const RRef<Counter>& counter) { return counter; });

TEST(References, AnObjectLivesUntilItsLastHolderLetsGo) {
  const Function use_kept("use_kept",
                          [](const RRef<RRef<Counter>>& kept) { return kept.local_value().rpc_sync(increase, 1); });
  on_first_of_three({increase, make_counter, keep, use_kept}, [&](Worker& worker) {
    for (const std::string& owner : worker.workers("w")) {
      RRef<Counter> counter = worker.remote(owner, make_counter, 5);
      EXPECT_EQ(std::pair(counter.owner(), counter.is_owner()), std::pair(owner, owner == "w0"));
      const auto kept = worker.remote("w2", keep, std::exchange(counter, {}));
      EXPECT_EQ(kept.rpc_sync(use_kept), 6);
      EXPECT_EQ(kept.to_here().to_here().value, 6);
    }
  });
}

TEST(References, ACallWaitsForTheObjectThatItNames) {
  const Function make_late("make_late", [](const RRef<Gate>& gate) {
    return gate.local_value().opened.future().then([] { return Counter{1}; });
  });
  on_first_of_three({increase, make_late}, [&](Worker& worker) {
    const RRef<Gate> gate = worker.remote("w1", make_gate);
    const Future<int> early = gate.remote(make_late).rpc_async(increase, 2);
    gate.rpc_sync(open_gate);
    EXPECT_EQ(early.wait(), 3);
  });
}

TEST(References, AChainOfRemotesMayComeBackToAWorkerThatIsStillWaiting) {
  const Function next("next", [](const RRef<Counter>& counter) { return Counter{counter.to_here().value + 1}; });
  on_first_of_three({next}, [&](Worker& worker) {
    RRef<Counter> counter = worker.make_rref<Counter>();
    for (int link = 0; link < 20; ++link) counter = worker.remote(link % 2 == 0 ? "w1" : "w2", next, counter);
    EXPECT_EQ(counter.to_here().value, 20);
  });
}

TEST(References, ARemoteThatFailsOrTimesOutSaysSoAndLeavesNothing) {
  on_first_of_three({increase, make_counter}, [](Worker& worker) {
    const RRef<Counter> failed = worker.remote("w1", make_counter, -1);
    EXPECT_TRUE(fails_with({"make_counter", "w1", "no counter starts at -1"}, [&] { failed.wait(); }));
    EXPECT_TRUE(fails_with({"no counter starts at -1"}, [&] { failed.to_here(); }));
    EXPECT_TRUE(fails_with({"increase", "no counter starts at -1"}, [&] { failed.rpc_sync(increase, 1); }));
    EXPECT_TRUE(fails_with({R"(on "w1", not here on "w0")"}, [&] { failed.local_value(); }));
    EXPECT_TRUE(fails_with({"RRef is null"}, [] { RRef<int>().to_here(); }));

    const RRef<Gate> gate = worker.remote("w1", make_gate);
    const auto late = worker.remote({"w1", 20ms}, pass_gate, gate);
    EXPECT_EQ(call_error_of([&] { late.to_here(); }).cause, CallError::Cause::timed_out);
    gate.rpc_sync(open_gate);
  });
}

TEST(ManyReferences, AHundredThousandLeaveNothingBehind) {
  std::atomic<int> alive = 0;
  struct Tracked {
    explicit Tracked(std::atomic<int>& count) : count(&count, [](std::atomic<int>* all) { --*all; }) { ++count; }
    std::shared_ptr<std::atomic<int>> count;
  };
  const Function make_one("make_one", [&] { return Tracked(alive); });
  const Function make_many("make_many", [&](Worker& worker, int count) {
    std::vector<RRef<Tracked>> made(count);
    for (RRef<Tracked>& one : made) one = worker.make_rref<Tracked>(alive);
    return made;
  });
  const Function count_alive("count_alive", [&] { return alive.load(); });
  const Function drop("drop", [](const std::vector<RRef<Tracked>>& /*references*/) {});
  on_first_of_three({make_one, make_many, drop, count_alive}, [&](Worker& worker) {
    for (int round = 0; round < 100; ++round) {
      std::vector<RRef<Tracked>> references = worker.rpc_sync("w1", make_many, 980);
      EXPECT_GE(worker.rpc_sync("w1", count_alive), 980);
      references.resize(50);
      for (int i = 0; i < 20; ++i) references.push_back(worker.remote("w1", make_one));
      worker.rpc_async("w2", drop, references);
    }
    expect_usage(worker, "w2", {});
    expect_usage(worker, "w0", {});
    expect_usage(worker, "w1", {});
    EXPECT_EQ(worker.rpc_sync("w1", count_alive), 0);
  });
}

/// Workers that all run on the test's thread, over a network that delivers a message only when it is told to.
class SlowNetwork {
 public:
  static constexpr int kWorkers = 4;

  SlowNetwork(const DeviceMesh& mesh, const std::vector<AnyFunction>& functions) {
    detail::AgentSetup setup{.mesh = mesh,
                             .own_mesh = mesh,
                             .functions = functions,
                             .timeout = 1h,
                             .max_message_bytes = 1 << 20,
                             .job = std::make_shared<weft::detail::Job>(kWorkers)};
    for (int rank = 0; rank < kWorkers; ++rank) setup.workers.push_back({std::to_string(rank), "", rank});
    for (; setup.rank < kWorkers; ++setup.rank) {
      setup.transport = std::make_shared<Link>(*this, setup.rank);
      agents_.push_back(std::make_shared<detail::Agent>(setup));
    }
  }

  Worker& operator[](int rank) { return agents_[rank]->worker(); }

  /// Delivers the oldest message from one worker to another. Returns whether there was one.
  bool deliver(int from, int to) {
    if (in_flight_[from][to].empty()) return false;
    arrived_ = std::move(in_flight_[from][to].front());
    in_flight_[from][to].pop_front();
    for (int i = 0; i < 8; ++i) agents_[to]->poll();
    return true;
  }

 private:
  struct Link : detail::Transport {
    Link(SlowNetwork& network, int rank) : network(network), rank(rank) {}
    void send(int receiver, detail::Message message) override {
      message.sender = rank;
      network.in_flight_[rank][receiver].push_back(std::move(message));
    }
    std::optional<detail::Message> receive(Deadline /*deadline*/) override {
      return std::exchange(network.arrived_, {});
    }

    SlowNetwork& network;
    int rank;
  };

  std::deque<detail::Message> in_flight_[kWorkers][kWorkers];
  std::optional<detail::Message> arrived_;
  std::vector<std::shared_ptr<detail::Agent>> agents_;
};

TEST(ManyReferences, NoOrderOfMessagesFreesAnObjectEarlyOrKeepsIt) {
  constexpr int kLast = SlowNetwork::kWorkers - 1;
  std::vector<RRef<Counter>> held;
  const Function hold("hold", [&](const RRef<Counter>& counter) { held.push_back(counter); });
  weft::launch({{"dp", 1}}, kPatient.launch, [&](const DeviceMesh& mesh) {
    for (int seed = 0; seed < 20; ++seed) {
      testing::Draws draws(seed);
      SlowNetwork network(mesh, {make_counter, increase, hold});
      const auto anyone = [&] { return draws.between(0, kLast); };
      std::vector<Future<int>> uses;
      for (int move = 0; move < 200; ++move) {
        if (held.empty()) held.push_back(network[anyone()].remote(std::to_string(anyone()), make_counter, 0));
        const auto one = held.begin() + draws.between(0, static_cast<int>(held.size()) - 1);
        if (draws.one_in(3)) one->worker().rpc_async(std::to_string(anyone()), hold, *one);
        if (draws.one_in(4)) uses.push_back(one->rpc_async(increase, 1));
        if (draws.one_in(3)) held.erase(one);
        for (int i = 0; i < 4; ++i) network.deliver(anyone(), anyone());
      }
      for (bool moved = true; std::exchange(moved, false);) {
        held.clear();
        for (int from = 0; from <= kLast; ++from) {
          for (int to = 0; to <= kLast; ++to) moved |= network.deliver(from, to);
        }
      }
      for (const Future<int>& use : uses) ASSERT_TRUE(use.done() && use.wait() > 0) << "seed " << seed;
      for (int rank = 0; rank <= kLast; ++rank) EXPECT_EQ(network[rank].usage(), Usage{}) << "seed " << seed;
    }
  });
}

}  // namespace
}  // namespace weft::rpc
