#include "weft/rpc/future.h"

#include <algorithm>

#include "weft/rpc/agent.h"

namespace weft::rpc::detail {

void check_assigned(const FutureState::Pointer& state) {
  check(state != nullptr, "this Future is null: it was default-constructed and never assigned.");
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

FutureState::Pointer FutureState::derived() {
  auto state = std::make_shared<FutureState>();
  state->is_derived_ = true;
  return state;
}

void FutureState::follow(FutureState& source, Callback callback) {
  if (source.done) return callback(source);
  agent = source.agent;
  const auto entry = sources_.insert(sources_.end(), source.weak_from_this());
  source.on_done([self = shared_from_this(), entry, callback = std::move(callback)](const FutureState& outcome) {
    self->sources_.erase(entry);
    callback(outcome);
  });
}

FutureState::Pointer FutureState::all_of(const std::vector<Pointer>& parts) {
  if (parts.empty()) return finished(nullptr);
  Pointer all = derived();
  const auto remaining = std::make_shared<size_t>(parts.size());
  for (const Pointer& part : parts) {
    all->follow(*part, [all, remaining](const FutureState& one) {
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
  for (Wait* wait : waits) wait->end();
  const Pointer self = shared_from_this();  // A callback may drop the last handle.
  for (const Callback& callback : std::exchange(callbacks, {})) callback(*self);
}

void FutureState::on_done(Callback callback) {
  if (done) return callback(*this);
  callbacks.push_back(std::move(callback));
}

FutureState::Pointer FutureState::then(std::function<Pointer(const Value&)> next) {
  Pointer result = derived();
  result->follow(*this, [result, next = std::move(next)](const FutureState& first) {
    Pointer second;
    try {
      second = first.error ? finished(nullptr, first.error) : next(first.value);
    } catch (...) {
      second = finished(nullptr, std::current_exception());
    }
    result->follow(*second, [result](const FutureState& last) { result->finish(last.value, last.error); });
  });
  return result;
}

bool FutureState::needs_promise() const {
  if (done || is_reply) return false;
  // A source that has gone was a Promise that was dropped, or one that depended on such a Promise.
  return !is_derived_ || std::ranges::any_of(sources_, [](const std::weak_ptr<FutureState>& source) {
    return source.expired() || source.lock()->needs_promise();
  });
}

bool FutureState::poll() {
  const Pointer self = shared_from_this();  // A call that is served meanwhile may drop the last handle.
  if (!done) Agent::of(agent).poll();
  return self->done;
}

Value FutureState::wait() {
  const Pointer self = shared_from_this();
  if (!done) Agent::of(agent).wait_for(*self);
  if (error) std::rethrow_exception(error);
  return value;
}

}  // namespace weft::rpc::detail
