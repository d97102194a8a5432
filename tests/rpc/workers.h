#pragma once

#include <gmock/gmock.h>

#include "tests/support/devices.h"
#include "tests/support/errors.h"
#include "tests/support/values.h"
#include "weft/rpc/rpc.h"

// The suites Calls, References and Autograd run three workers, which share nothing but what they send each other. So
// processes_test.cpp can run them again as three processes.

namespace weft::rpc {

using namespace std::chrono_literals;
using ::testing::ElementsAre;
using testing::fails_with;
using testing::Floats;
using ::testing::HasSubstr;

inline const Options kPatient{.launch = {.device = DeviceKind::cpu, .timeout = 4min}, .timeout = 4min};

/// Calls wait at a gate until it is opened. Each then gets a reference to a new object.
struct Gate {
  explicit Gate(Worker& worker) : worker(worker), opened(worker) {}

  Future<RRef<int>> pass() {
    return opened.future().then([&owner = worker] { return owner.make_rref<int>(7); });
  }
  void open() const { opened.set_result(); }

  Worker& worker;
  Promise<void> opened;
};

inline const Function make_gate("make_gate", [](Worker& worker) { return std::make_shared<Gate>(worker); });
inline const Function pass_gate("pass_gate", &Gate::pass);
inline const Function open_gate("open_gate", &Gate::open);
inline const Function add("add", [](int a, int b) { return a + b; });
inline const Function usage_of("usage_of", [](Worker& worker) { return worker.usage(); });

inline std::vector<AnyFunction> with_common(std::vector<AnyFunction> functions) {
  functions.insert(functions.end(), {make_gate, pass_gate, open_gate, add, usage_of});
  return functions;
}

/// Releases take a while to go round, so this asks again and again.
inline void expect_usage(Worker& worker, const std::string& of, const Usage& expected) {
  const auto usage = [&] {
    return of == worker.name() ? (worker.poll(), worker.usage()) : worker.rpc_sync(of, usage_of);
  };
  const Deadline deadline = deadline_after(1min);
  while (usage() != expected && Deadline::clock::now() < deadline) continue;
  const auto [owned, held, pending] = usage();
  EXPECT_EQ(usage(), expected) << of << " owns " << owned << ", holds " << held << " and awaits " << pending;
}

/// Runs `body` on "w0", while "w1" and "w2" serve. Then checks that nothing is left on any of them.
inline void on_first_of_three(const std::vector<AnyFunction>& functions, const std::function<void(Worker&)>& body,
                              const Options& options = kPatient) {
  launch({{"w", 3}}, with_common(functions), options, [&](Worker& worker) {
    if (worker.index() != 0) return;
    body(worker);
    for (const char* name : {"w1", "w2", "w0"}) expect_usage(worker, name, {});
  });
}

/// The CallError that `body` throws.
inline CallError call_error_of(const std::function<void()>& body) {
  try {
    body();
  } catch (const CallError& error) {
    return error;
  }
  throw Error("no CallError was thrown.");
}

}  // namespace weft::rpc
