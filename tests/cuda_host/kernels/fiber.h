#pragma once

#include <cstddef>

namespace weft::cuda_host {

/// A function with a stack of its own. Switching makes no system call, as a GEMM switches millions of times.
class Fiber {
 public:
  /// `body` starts at the first `resume`, and must never return.
  explicit Fiber(void (*body)());
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;
  ~Fiber();

  /// Runs the fiber until it calls `suspend`.
  void resume();
  void suspend();

 private:
  struct Context {
    void* registers[5]{};
    const void* stack = nullptr;
    size_t stack_bytes = 0;
  };

  static void enter();
  void switch_to(Context& from, Context& to);

  void (*body_)();
  void* mapping_;
  Context own_;
  Context caller_;
  bool started_ = false;
};

}  // namespace weft::cuda_host
