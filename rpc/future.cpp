#include "weft/rpc/future.h"

#include <algorithm>

#include "weft/rpc/agent.h"

namespace weft::rpc::detail {

const FutureState::Pointer& checked(const FutureState::Pointer& state) {
  check(state != nullptr, "this Future is null: it was default-constructed and never assigned.");
  return state;
}

FutureState::Pointer FutureState::pending(const Worker& worker) {
  auto state = std::make_shared<FutureState>();
  state->agent = worker.agent().weak_from_this();
  return state;
}

FutureState::Pointer FutureState::finished(Value value, std::exception_ptr error) {
  auto state = std::make_shared<FutureState>();
  state->finish(std::move(value), std::move(error));
  return state;
}

FutureState::Pointer FutureState::all_of(const std::vector<Pointer>& parts) {
  if (parts.empty()) return finished(nullptr);
  auto all = std::make_shared<FutureState>();
  const auto remaining = std::make_shared<size_t>(parts.size());
  for (const Pointer& part : parts) {
    if (!part->done) all->agent = part->agent;
    all->deadline = std::max(all->deadline, part->deadline);
    part->on_done([all, remaining](const FutureState& one) {
      if (!all->done && (one.error || --*remaining == 0)) all->finish(nullptr, one.error);
    });
  }
  return all;
}

void FutureState::finish(Value result, std::exception_ptr failure) {
  check(!done, "this Promise has been set already; make a new one for each result.");
  done = true;
  value = std::move(result);
  error = std::move(failure);
  run_callbacks();
}

void FutureState::run_callbacks() {
  // A callback may drop the last handle to this state, so they are all given a copy.
  const std::vector<Callback> due = std::exchange(callbacks, {});
  const FutureState outcome = *this;
  for (const Callback& callback : due) callback(outcome);
}

void FutureState::on_done(Callback callback) {
  if (done) return callback(*this);
  callbacks.push_back(std::move(callback));
}

FutureState::Pointer FutureState::then(std::function<Pointer(const Value&)> next) {
  auto result = std::make_shared<FutureState>();
  result->agent = agent;
  result->deadline = deadline;
  on_done([result, next = std::move(next)](const FutureState& first) {
    Pointer second;
    try {
      second = first.error ? finished(nullptr, first.error) : next(first.value);
    } catch (...) {
      second = finished(nullptr, std::current_exception());
    }
    if (!second->done) result->agent = second->agent;
    result->deadline = std::max(result->deadline, second->deadline);
    second->on_done([result](const FutureState& last) { result->finish(last.value, last.error); });
  });
  return result;
}

bool FutureState::poll() const {
  if (!done) Agent::of(agent).poll();
  return done;
}

const Value& FutureState::wait() const {
  if (!done) Agent::of(agent).wait_for(*this);
  if (error) std::rethrow_exception(error);
  return value;
}

}  // namespace weft::rpc::detail
