#include "tests/cuda_host/kernels/fiber.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <cstdint>
#include <new>

// Null without AddressSanitizer, which has to be told whose stack is in use.
extern "C" [[gnu::weak]] void __sanitizer_start_switch_fiber(void** fake_stack, const void* stack, size_t bytes);
extern "C" [[gnu::weak]] void __sanitizer_finish_switch_fiber(void* fake_stack, const void** last_stack, size_t* bytes);

namespace weft::cuda_host {
namespace {

constexpr size_t kFiberStackBytes = size_t{260} << 10;

Fiber* starting_fiber = nullptr;

/// __builtin_longjmp may not share a function with its __builtin_setjmp.
[[gnu::noinline]] void jump(void** registers) { __builtin_longjmp(registers, 1); }

}  // namespace

Fiber::Fiber(void (*body)())
    : body_(body),
      mapping_(mmap(nullptr, kFiberStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
  if (mapping_ == MAP_FAILED) throw std::bad_alloc();
  // Stacks whose tops all lie at the same place in a page would fight over a few cache sets.
  own_.stack = mapping_;
  own_.stack_bytes = kFiberStackBytes - reinterpret_cast<uintptr_t>(mapping_) / kFiberStackBytes % 64 * 64;
}

Fiber::~Fiber() { munmap(mapping_, kFiberStackBytes); }

void Fiber::resume() { switch_to(caller_, own_); }

void Fiber::suspend() { switch_to(own_, caller_); }

void Fiber::enter() {
  Fiber& fiber = *starting_fiber;
  if (__sanitizer_finish_switch_fiber != nullptr) {
    __sanitizer_finish_switch_fiber(nullptr, &fiber.caller_.stack, &fiber.caller_.stack_bytes);
  }
  fiber.body_();
}

void Fiber::switch_to(Context& from, Context& to) {
  void* fake_stack = nullptr;
  if (__sanitizer_start_switch_fiber != nullptr) __sanitizer_start_switch_fiber(&fake_stack, to.stack, to.stack_bytes);
  if (__builtin_setjmp(from.registers) == 0) {
    if (started_) jump(to.registers);
    started_ = true;
    starting_fiber = this;
    static ucontext_t first;
    getcontext(&first);
    first.uc_stack = {.ss_sp = mapping_, .ss_size = own_.stack_bytes};
    makecontext(&first, enter, 0);
    setcontext(&first);
  }
  if (__sanitizer_finish_switch_fiber != nullptr)
    __sanitizer_finish_switch_fiber(fake_stack, &to.stack, &to.stack_bytes);
}

}  // namespace weft::cuda_host
