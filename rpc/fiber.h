#pragma once

#include <ucontext.h>

#include <exception>
#include <functional>

namespace weft::rpc::detail {

/// A stack of its own, on which a function can stop halfway and go on later. It stays on the thread that made it.
class Fiber {
 public:
  Fiber();
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;
  /// Its function must have finished.
  ~Fiber();

  /// Gives it a function, which starts at the next `resume`. Any earlier one must have finished.
  void assign(std::function<void()> body) { body_ = std::move(body); }
  /// Runs the function until it suspends or finishes, and returns whether it has finished.
  bool resume();
  /// Called by the function, to return from `resume`.
  void suspend() { jump(own_, caller_); }
  /// What the finished function threw, if anything.
  std::exception_ptr take_error();

 private:
  struct Context {
    ucontext_t registers{};
    // These are for the sanitizers.
    const void* stack = nullptr;
    size_t stack_bytes = 0;
    void* tsan_fiber = nullptr;
  };

  static void enter();
  static void jump(Context& from, Context& to, bool for_good = false);

  std::byte* mapping_;
  Context own_, caller_;
  std::function<void()> body_;
  bool finished_ = false;
  std::exception_ptr error_;
};

}  // namespace weft::rpc::detail
