// Workers as processes, over sockets. Each test starts this program again once for each rank.

#include <csignal>

#include "tests/process/jobs.h"
#include "tests/rpc/workers.h"

namespace weft::rpc {
namespace {

using weft::detail::process::Ending;

bool is_a_rank() { return std::getenv("WEFT_TEST_RANK") != nullptr; }

/// Runs the tests that match `filter`, or else the current one, on each rank. No launcher ends the others when one
/// dies. If `last_is_doomed`, the last rank's result is ignored, and it is killed once the others have ended.
void expect_ranks_to_pass(int size, bool last_is_doomed, std::string filter = "") {
  const ::testing::TestInfo& test = *::testing::UnitTest::GetInstance()->current_test_info();
  if (filter.empty()) filter = fmt::format("{}.{}", test.test_suite_name(), test.name());
  const Ending ending = weft::detail::process::run(
      R"(export WEFT_TEST_RANK=1 WORLD_SIZE={0} MASTER_ADDR=127.0.0.1 MASTER_PORT={1}
         for rank in $(seq 0 {2}); do
           export RANK=$rank
           if [ $rank = {3} ]; then rpc_test --gtest_filter='{4}' >/dev/null 2>&1 & doomed=$!; continue; fi
           (rpc_test --gtest_brief=1 --gtest_filter='{4}'; echo status $?) & others="$others $!"
         done
         wait $others; [ -z "$doomed" ] || kill -9 $doomed 2>/dev/null)",
      size, weft::detail::process::free_port(), size - 1, last_is_doomed ? size - 1 : -1, filter);
  EXPECT_EQ(ending.count("status 0\n"), last_is_doomed ? size - 1 : size) << ending;
  EXPECT_EQ(ending.count(" 0 tests from"), 0) << ending;
}

const Function raise_signal("raise_signal", [](int signal) { std::raise(signal); });

TEST(Processes, MakeCallsAsThreadsDo) { expect_ranks_to_pass(3, false, "Calls.*:CallsOnDevices.*/cpu"); }
TEST(Processes, HoldReferencesAsThreadsDo) { expect_ranks_to_pass(3, false, "References.*"); }
TEST(Processes, PassGradientsAsThreadsDo) { expect_ranks_to_pass(3, false, "Autograd.*:AutogradOnDevices.*/cpu"); }

TEST(Processes, MustBeAsManyAsTheWorkers) {
  if (!is_a_rank()) return expect_ranks_to_pass(2, false);
  EXPECT_TRUE(fails_with({"started 2 processes, but the roles have 3 workers"},
                         [] { launch({{"w", 3}}, {}, kPatient, [](Worker& /*worker*/) {}); }));
}

TEST(Processes, AKilledWorkerFailsItsCallsAtOnceAndLetsGoOfItsReferences) {
  if (!is_a_rank()) return expect_ranks_to_pass(3, true);
  const Function hold("hold", [](const RRef<Gate>& gate) { return gate; });
  bool finished = false;
  const auto body = [&](Worker& worker) {
    if (worker.index() != 0) return;
    const auto held = worker.remote("w2", hold, worker.remote("w1", make_gate));
    held.wait();
    expect_usage(worker, "w1", {.owned_objects = 1});
    const auto earlier = worker.rpc_async({"w2", 1h}, pass_gate, worker.remote("w2", make_gate));

    const CallError error = call_error_of([&] { worker.rpc_sync({"w2", 1h}, raise_signal, SIGKILL); });
    EXPECT_EQ(error.cause, CallError::Cause::worker_lost);
    EXPECT_THAT(error.what(), HasSubstr(R"(on worker "w2": the worker has died)"));
    EXPECT_EQ(call_error_of([&] { earlier.wait(); }).cause, CallError::Cause::worker_lost);
    EXPECT_EQ(call_error_of([&] { held.to_here(1h); }).cause, CallError::Cause::worker_lost);
    expect_usage(worker, "w1", {});
    finished = true;
  };
  EXPECT_TRUE(fails_with({"worker \"w2\" did not finish"},
                         [&] { launch({{"w", 3}}, with_common({hold, raise_signal}), kPatient, body); }));
  EXPECT_EQ(finished, std::getenv("RANK") == std::string("0"));
}

TEST(Processes, APausedWorkerTimesOutAndDoesNotHoldUpShutdown) {
  if (!is_a_rank()) return expect_ranks_to_pass(2, true);
  // This launch waits for the slower process to start, so that the next can have a short timeout.
  launch({{"w", 2}}, {}, kPatient, [](Worker& /*worker*/) {});
  Options options = kPatient;
  options.launch.timeout = 4s;
  bool finished = false;
  const auto body = [&](Worker& worker) {
    if (worker.index() != 0) return;
    EXPECT_EQ(call_error_of([&] { worker.rpc_sync({"w1", 100ms}, raise_signal, SIGSTOP); }).cause,
              CallError::Cause::timed_out);
    finished = true;
  };
  EXPECT_TRUE(fails_with({"worker \"w1\" did not finish", "silent for 4 s"},
                         [&] { launch({{"w", 2}}, {raise_signal}, options, body); }));
  EXPECT_TRUE(finished);
}

}  // namespace
}  // namespace weft::rpc
