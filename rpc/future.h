#pragma once

#include <chrono>
#include <exception>
#include <functional>
#include <list>
#include <memory>
#include <string>
#include <type_traits>
#include <vector>

#include "weft/runtime/error.h"

namespace weft::rpc {

using Seconds = std::chrono::duration<double>;

class Worker;
template <class T>
class Future;

/// The error of a remote call. The worker that catches it can go on.
class CallError : public Error {
 public:
  enum class Cause {
    failed,       ///< The function threw, or the worker refused the call.
    timed_out,    ///< The function may have run, or may yet.
    worker_lost,  ///< The worker has died, or can't be reached.
  };

  CallError(const std::string& message, Cause cause, std::string worker)
      : Error(message), cause(cause), worker(std::move(worker)) {}

  Cause cause;
  std::string worker;  ///< The one that was called.
};

namespace detail {

class Agent;
class Wait;

/// An object whose type is known to the template that made it. Null for void.
using Value = std::shared_ptr<void>;

/// What the copies of a future share.
class FutureState : public std::enable_shared_from_this<FutureState> {
 public:
  using Pointer = std::shared_ptr<FutureState>;
  using Callback = std::function<void(const FutureState&)>;

  static Pointer pending(const Worker& worker);
  static Pointer finished(Value value, std::exception_ptr error = {});
  /// Is done when all the `parts` are, or fails with the first of them that does.
  static Pointer all_of(const std::vector<Pointer>& parts);

  /// Stores the value or the error, and runs the callbacks.
  void finish(Value result, std::exception_ptr failure = {});
  /// Calls `callback`, which must not throw, once this is done. That may be at once.
  void on_done(Callback callback);
  Pointer then(std::function<Pointer(const Value&)> next);

  bool poll();
  Value wait();
  /// Whether it depends on a Promise that is not set. Any other future is done by the deadlines of its calls.
  bool needs_promise() const;

  std::weak_ptr<Agent> agent;
  bool is_reply = false;  ///< Whether it is the future of a call.
  bool done = false;
  Value value;
  std::exception_ptr error;
  std::vector<Callback> callbacks;
  std::vector<Wait*> waits;  ///< These end when it is done.

 private:
  static Pointer derived();
  /// Like `source.on_done`, for a `callback` on which this future depends.
  void follow(FutureState& source, Callback callback);

  bool is_derived_ = false;                        ///< Whether it comes from `then` or `all_of`.
  std::list<std::weak_ptr<FutureState>> sources_;  ///< Those that it is following and has yet to hear from.
};

template <class T>
struct WithoutFuture {
  using Type = T;
};
template <class T>
struct WithoutFuture<Future<T>> {
  using Type = T;
};
/// The value that a function gives in the end, if it returns an R.
template <class R>
using Eventual = typename WithoutFuture<std::decay_t<R>>::Type;

/// Calls `function`, and wraps its result in a future unless it is one.
template <class Callable>
FutureState::Pointer as_future(const Callable& function) {
  using R = std::decay_t<decltype(function())>;
  if constexpr (std::is_void_v<R>) {
    function();
    return FutureState::finished(nullptr);
  } else if constexpr (std::is_same_v<R, Eventual<R>>) {
    return FutureState::finished(std::make_shared<R>(function()));
  } else {
    return function().state();
  }
}

/// Throws if `state` is null.
void check_assigned(const FutureState::Pointer& state);

}  // namespace detail

/// A value or an error that comes later. Copies share it. Only its worker's thread may use it.
template <class T>
class Future {
 public:
  Future() = default;
  explicit Future(detail::FutureState::Pointer state) : state_(std::move(state)) {}

  /// Serves other workers' calls until this is done, and then returns the value or throws the error.
  T wait() const {
    [[maybe_unused]] const detail::Value value = state()->wait();
    if constexpr (!std::is_void_v<T>) return *static_cast<const T*>(value.get());
  }
  /// Serves the calls that have arrived, and says whether `wait` would return at once.
  bool done() const { return state()->poll(); }

  /// The future of `next(value)`, which may itself return a future. An error skips `next` and is passed on.
  template <class Next>
  auto then(Next next) const {
    const auto call = [next = std::move(next)]([[maybe_unused]] const detail::Value& value) {
      if constexpr (std::is_void_v<T>) {
        return next();
      } else {
        return next(*static_cast<const T*>(value.get()));
      }
    };
    return Future<detail::Eventual<decltype(call(nullptr))>>(
        state()->then([call](const detail::Value& value) { return detail::as_future([&] { return call(value); }); }));
  }

  const detail::FutureState::Pointer& state() const {
    detail::check_assigned(state_);
    return state_;
  }

 private:
  detail::FutureState::Pointer state_;
};

/// A future that you complete yourself. A function defers its reply by returning one. Copies share the future.
template <class T>
class Promise {
 public:
  explicit Promise(const Worker& worker) : state_(detail::FutureState::pending(worker)) {}

  Future<T> future() const { return Future<T>(state_); }

  void set_result() const
    requires std::is_void_v<T>
  {
    state_->finish(nullptr);
  }
  template <class From = T>
  void set_result(From&& value) const {
    state_->finish(std::make_shared<T>(std::forward<From>(value)));
  }
  void set_exception(std::exception_ptr error) const { state_->finish(nullptr, std::move(error)); }

 private:
  detail::FutureState::Pointer state_;
};

/// Is done when all the `futures` are, or fails as soon as one of them does.
template <class T>
Future<void> collect_all(const std::vector<Future<T>>& futures) {
  std::vector<detail::FutureState::Pointer> states;
  states.reserve(futures.size());
  for (const Future<T>& future : futures) states.push_back(future.state());
  return Future<void>(detail::FutureState::all_of(states));
}

/// Returns the values of the `futures` in a vector, unless they are void. It throws as soon as one of them fails.
template <class T>
auto wait_all(const std::vector<Future<T>>& futures) {
  collect_all(futures).wait();
  if constexpr (!std::is_void_v<T>) {
    std::vector<T> values;
    values.reserve(futures.size());
    for (const Future<T>& future : futures) values.push_back(future.wait());
    return values;
  }
}

}  // namespace weft::rpc
