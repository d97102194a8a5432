#include <atomic>
#include <thread>

#include "tests/rpc/workers.h"
#include "weft/nn/loss_terms.h"

namespace weft::rpc {
namespace {

const Function echo("echo", [](const Tensor& x) { return x; });

struct Record {
  auto fields() { return std::tie(text, numbers, maybe, flags); }
  bool operator==(const Record&) const = default;

  std::string text;
  std::map<std::string, std::vector<double>> numbers;
  std::optional<std::pair<DType, Range>> maybe;
  std::vector<bool> flags;
};

TEST(Calls, ValuesArriveAsTheyWereSent) {
  const Function copy("copy", [](Worker& worker, const Record& record) { return std::pair(worker.name(), record); });
  on_first_of_three({copy}, [&](Worker& worker) {
    const Record full{std::string("a\0b", 3), {{"x", {1.5, -2}}, {"", {}}}, {{DType::bf16, {3, 9}}}, {true, false}};
    EXPECT_THAT(worker.workers("w"), ElementsAre("w0", "w1", "w2"));
    for (const std::string& name : worker.workers("w")) {
      EXPECT_EQ(worker.rpc_sync(name, add, 2, 3), 5);
      for (const Record& record : {full, Record()})
        EXPECT_EQ(worker.rpc_sync(name, copy, record), std::pair(name, record));
    }
  });
}

WEFT_DEVICE_SUITE(CallsOnDevices);

TEST_P(CallsOnDevices, TensorsKeepTheirTypesShapesAndValues) {
  const auto body = [&](Worker& worker) {
    Device& device = worker.mesh().device();
    const Tensor matrix = Tensor::from_values(device, {3, 4}, testing::counting(12));
    for (const Tensor& sent : {matrix, matrix.columns({1, 3}), matrix.slice({2, 3}), matrix.slice({1, 1}),
                               Tensor::from_values(device, {}, Floats{2.5}, DType::bf16),
                               Tensor::from_values(device, {2}, std::vector<int32_t>{-7, 9})}) {
      for (const char* name : {"w0", "w1"}) {
        const Tensor back = worker.rpc_sync(name, echo, sent);
        EXPECT_EQ(&back.device(), &device);
        EXPECT_NE(back.buffer(), sent.buffer());
        EXPECT_EQ(std::tuple(back.dtype(), back.shape(), back.values()),
                  std::tuple(sent.dtype(), sent.shape(), sent.values()));
      }
    }
    EXPECT_FALSE(worker.rpc_sync("w1", echo, Tensor()));
    const Tensor on_host = Tensor::from_values(*make_cpu_device(), {3, 4}, testing::counting(12)).columns({1, 3});
    EXPECT_EQ(worker.rpc_sync("w1", echo, on_host).values(), on_host.values());
  };
  on_first_of_three({echo}, body, {.launch = launch_options(), .timeout = kPatient.timeout});
}

// Each message is larger than a socket's buffers, and each tensor is overwritten while it would still be on its way.
TEST(Calls, LargeTensorsCrossAndMayBeOverwrittenAtOnce) {
  static constexpr int64_t kSize = 4 << 20;
  const auto fill = [](const Tensor& x, int byte) { x.device().fill(x.data(), std::byte(byte), 4 * kSize); };
  const auto is_filled = [](const Tensor& x, int byte) {
    return std::memcmp(x.data(), std::string(4 * kSize, static_cast<char>(byte)).data(), 4 * kSize) == 0;
  };
  const Function overwrite("overwrite", [&](const RRef<Tensor>& x) { fill(x.local_value(), 9); });
  const Function read("read", [](const RRef<Tensor>& x) { return x.local_value(); });
  const Function zeros("zeros",
                       [](Worker& worker) { return Tensor::zeros(worker.mesh().device(), {kSize}, DType::i32); });
  launch({{"w", 3}}, {echo, overwrite, read, zeros}, kPatient, [&](Worker& worker) {
    if (worker.index() == 2) return;
    const std::string other = worker.index() == 0 ? "w1" : "w0";
    const Tensor x = Tensor::empty(worker.mesh().device(), {kSize}, DType::i32);
    fill(x, 1);
    const Future<Tensor> back = worker.rpc_async(other, echo, x);
    fill(x, 2);
    EXPECT_TRUE(is_filled(back.wait(), 1));

    const RRef<Tensor> kept = worker.remote(other, zeros);
    kept.wait();
    const Future<Tensor> before = kept.rpc_async(read);
    kept.rpc_sync(overwrite);
    EXPECT_TRUE(is_filled(before.wait(), 0));
  });
}

/// Passes a call round the workers, each of which waits for the next.
const Function<int(int)> count_down("count_down", [](Worker& worker, int left) -> int {
  return left == 0 ? 0 : 1 + worker.rpc_sync(fmt::format("w{}", (worker.index() + 1) % 3), count_down, left - 1);
});

TEST(Calls, NestDeeplyAndEndlessRecursionIsAnError) {
  on_first_of_three({count_down}, [](Worker& worker) {
    EXPECT_EQ(worker.rpc_sync("w1", count_down, 300), 300);
    EXPECT_TRUE(
        fails_with({"256 calls are waiting inside each other"}, [&] { worker.rpc_sync("w1", count_down, -1); }));
  });
}

TEST(Calls, MoreMayWaitAtOnceThanAWorkerStarts) {
  on_first_of_three({count_down}, [](Worker& worker) {
    std::vector<Future<int>> replies;
    for (int i = 0; i < 300; ++i) {
      replies.push_back(worker.rpc_async("w1", count_down, 3));
      replies.push_back(
          worker.rpc_async("w2", add, 1, 1).then([&](int sum) { return worker.rpc_sync("w1", add, sum, 1); }));
    }
    EXPECT_EQ(wait_all(replies), std::vector(600, 3));
  });
}

TEST(Calls, ThoseThatWaitFinishInAnyOrderAndKeepTheirOwnScopes) {
  const Function wait_at("wait_at", [](Worker& worker, const RRef<Gate>& gate, const std::string& word) {
    const auto& recorder = worker.mesh().device().recorder();
    EXPECT_EQ(recorder.loss_terms(), nullptr);
    const LossTerms terms(worker.mesh());
    try {
      throw Error(word);
    } catch (const Error&) {
      gate.rpc_sync(pass_gate);
      EXPECT_EQ(recorder.loss_terms(), &terms);
      throw;
    }
  });
  on_first_of_three({wait_at}, [&](Worker& worker) {
    const RRef<Gate> early = worker.remote("w2", make_gate), late = worker.remote("w2", make_gate);
    const Future<void> first = worker.rpc_async("w1", wait_at, early, "first");
    const Future<void> second = worker.rpc_async("w1", wait_at, late, "second");
    worker.rpc_sync("w1", add, 1, 1);
    early.rpc_sync(open_gate);
    EXPECT_TRUE(fails_with({"first"}, [&] { first.wait(); }));
    late.rpc_sync(open_gate);
    EXPECT_TRUE(fails_with({"second"}, [&] { second.wait(); }));
  });
}

TEST(Calls, AFunctionThatPollsLetsOthersRun) {
  const Function spin("spin", [](const RRef<Gate>& gate) {
    while (!gate.local_value().opened.future().done()) continue;
  });
  on_first_of_three({spin}, [&](Worker& worker) {
    const RRef<Gate> gate = worker.remote("w1", make_gate);
    const Future<void> spinning = gate.rpc_async(spin);
    gate.rpc_sync(open_gate);
    spinning.wait();
  });
}

TEST(Calls, ADeferredReplyLeavesTheWorkerFree) {
  const Function relay("relay", [](Worker& worker, const RRef<Gate>& gate) {
    return gate.rpc_async(pass_gate).then(
        [&](const RRef<int>& seven) { return worker.rpc_async("w0", add, seven.to_here(), 1); });
  });
  on_first_of_three({relay}, [&](Worker& worker) {
    const RRef<Gate> gate = worker.remote("w2", make_gate);
    const Future<int> reply = worker.rpc_async("w1", relay, gate);
    EXPECT_EQ(worker.rpc_sync("w1", add, 1, 1), 2);
    EXPECT_FALSE(reply.done());
    gate.rpc_sync(open_gate);
    while (!reply.done()) continue;
    EXPECT_EQ(reply.wait(), 8);
  });
}

TEST(Calls, AnExceptionReachesItsCallerAndEndsNothing) {
  const Function divide("divide", [](int a, int b) { return b != 0 ? a / b : throw std::domain_error("by zero"); });
  const Function outer("outer", [&](Worker& worker) { return worker.rpc_sync("w2", divide, 1, 0); });
  on_first_of_three({divide, outer}, [&](Worker& worker) {
    const CallError error = call_error_of([&] { worker.rpc_sync("w1", outer); });
    EXPECT_STREQ(error.what(), R"("outer" failed on worker "w1": "divide" failed on worker "w2": by zero)");
    EXPECT_EQ(std::pair(error.cause, error.worker), std::pair(CallError::Cause::failed, std::string("w1")));

    const Future<int> skipped = worker.rpc_async("w0", divide, 1, 0).then([](int /*quotient*/) { return 0; });
    EXPECT_TRUE(
        fails_with({"w0", "by zero"}, [&] { wait_all(std::vector{worker.rpc_async("w2", add, 1, 1), skipped}); }));
    EXPECT_EQ(worker.rpc_sync("w2", divide, 6, 3), 2);
  });
}

TEST(Calls, MistakesAreErrorsAtTheCaller) {
  const Function grow("grow", [](int size) { return std::string(size, 'x'); });
  const Function unlisted("unlisted", [](const std::string& /*text*/) {});
  const Function other_add("add", [](float a, float b) { return a + b; });
  Options options = kPatient;
  options.max_message_bytes = 1 << 16;
  const auto body = [&](Worker& worker) {
    EXPECT_TRUE(fails_with({"no worker \"w3\"", "w0 to w2"}, [&] { worker.rpc_sync("w3", add, 1, 2); }));
    EXPECT_TRUE(fails_with({"unlisted", "w1", "add it to the list"}, [&] { worker.rpc_sync("w1", unlisted, ""); }));
    EXPECT_TRUE(fails_with({"add", "w1", "int (int, int)"}, [&] { worker.rpc_sync("w1", other_add, 1, 2); }));
    EXPECT_TRUE(fails_with({"must be positive"}, [&] { worker.rpc_sync({"w1", 0s}, add, 1, 2); }));
    EXPECT_TRUE(fails_with({"128.1 KiB is over the limit of 64.0 KiB"},
                           [&] { worker.rpc_sync("w1", unlisted, std::string(1 << 17, 'x')); }));
    EXPECT_TRUE(fails_with({"grow", "w1", "max_message_bytes"}, [&] { worker.rpc_sync("w1", grow, 1 << 17); }));
    EXPECT_TRUE(fails_with({"Trainer's step"}, [&] {
      worker.mesh().device().recorder().record([&] { worker.rpc_sync("w1", add, 1, 2); });
    }));
    std::jthread([&] {
      EXPECT_TRUE(fails_with({"only the thread"}, [&] { worker.rpc_sync("w1", add, 1, 2); }));
    }).join();
    EXPECT_EQ(worker.rpc_sync("w1", grow, 60'000).size(), 60'000);
  };
  on_first_of_three({grow}, body, options);
}

TEST(Calls, AReplyAfterTheDeadlineIsDroppedWithItsReferences) {
  on_first_of_three({}, [](Worker& worker) {
    const RRef<Gate> gate = worker.remote("w1", make_gate);
    const Future<RRef<int>> late = worker.rpc_async({"w1", 20ms}, pass_gate, gate);
    const CallError error = call_error_of([&] { late.wait(); });
    EXPECT_EQ(error.cause, CallError::Cause::timed_out);
    EXPECT_THAT(error.what(), HasSubstr(R"("pass_gate" failed on worker "w1": there was no reply in 0.02 s)"));
    gate.rpc_sync(open_gate);
    EXPECT_EQ(call_error_of([&] { late.wait(); }).cause, CallError::Cause::timed_out);
  });
}

TEST(Calls, ShutdownWaitsForWorkInFlight) {
  // Nobody waits for any of these calls, and all but the first are made after their senders' bodies have returned.
  std::atomic<int> workers = 0, served = 0;
  const Function<void(int)> hand_on("hand_on", [&](Worker& worker, int left) {
    ++served;
    if (left > 1) worker.rpc_async(fmt::format("w{}", (worker.index() + 1) % 3), hand_on, left - 1);
  });
  launch({{"w", 3}}, {hand_on}, kPatient, [&](Worker& worker) {
    ++workers;
    if (worker.index() == 0) worker.rpc_async("w1", hand_on, 90);
  });
  EXPECT_EQ(served, 30 * workers);
}

TEST(Launch, SixtyFourWorkersStartAndCallEachOther) {
  std::atomic<int> sum = 0;
  launch({{"server"}, {"w", 63}}, {add}, kPatient, [&](Worker& worker) {
    sum += worker.rpc_sync(fmt::format("w{}", 62 - worker.index()), add, worker.rpc_sync("server", add, 1, 1), 1);
  });
  EXPECT_EQ(sum, 3 * 64);
}

TEST(Launch, AnExceptionInABodyEndsAllTheWorkers) {
  std::weak_ptr<int> on_a_stack;
  const Function wait_there("wait_there", [&](Worker& worker) {
    const auto local = std::make_shared<int>();
    on_a_stack = local;
    worker.rpc_sync("a", pass_gate, worker.remote("a", make_gate));
  });
  const auto body = [&](Worker& worker) {
    if (worker.name() != "c") return;
    worker.rpc_async("b", wait_there);
    fail("gave up after {}", worker.rpc_sync("b", add, 1, 2));
  };
  EXPECT_TRUE(fails_with({"gave up after 3"},
                         [&] { launch({{"a"}, {"b"}, {"c"}}, with_common({wait_there}), kPatient, body); }));
  EXPECT_TRUE(on_a_stack.expired());
}

TEST(Launch, RefusesClashingNames) {
  const auto idle = [](Worker& /*worker*/) {};
  const Function other_add("add", [] {});
  EXPECT_TRUE(fails_with({"two workers are named \"w1\""}, [&] { launch({{"w", 2}, {"w1"}}, {}, kPatient, idle); }));
  EXPECT_TRUE(
      fails_with({"two functions are named \"add\""}, [&] { launch({{"w"}}, {add, other_add}, kPatient, idle); }));
  EXPECT_TRUE(fails_with({"can't have 0 workers"}, [&] { launch({{"w", 0}}, {}, kPatient, idle); }));
}

TEST(Launch, NoWaitIsEndlessAndHandlesMayOutliveIt) {
  RRef<int> kept;
  launch({{"w"}}, with_common({}), {.launch = kPatient.launch, .timeout = 20ms}, [&](Worker& worker) {
    kept = worker.make_rref<int>(1);
    const Promise<int> promise(worker);
    EXPECT_TRUE(fails_with({"a Promise that nothing has set"}, [&] { promise.future().wait(); }));
    const Future<int> dropped = Promise<int>(worker).future().then([](int value) { return value; });
    EXPECT_TRUE(fails_with({"a Promise that nothing has set"}, [&] { dropped.wait(); }));

    // A call has its own deadline, also when a callback makes it.
    const RRef<Gate> gate = worker.make_rref<Gate>(worker);
    const auto pass_slowly = [&](int /*sum*/) { return worker.rpc_async({"w", 200ms}, pass_gate, gate); };
    const auto slow = worker.rpc_async({"w", 1h}, add, 1, 1).then(pass_slowly);
    EXPECT_TRUE(fails_with({"no reply in 0.2 s"}, [&] { wait_all(std::vector{slow}); }));

    promise.set_result(1);
    EXPECT_TRUE(fails_with({"set already"}, [&] { promise.set_result(2); }));
  });
  EXPECT_TRUE(fails_with({"rpc::launch has returned"}, [&] { kept.to_here(); }));
}

}  // namespace
}  // namespace weft::rpc
