#include "weft/rpc/fiber.h"

#include <cxxabi.h>
#include <sys/mman.h>

#include <cerrno>
#include <cstring>
#include <utility>

#include "weft/runtime/error.h"

// A sanitizer has to be told which stack is in use. Each of these is null without its sanitizer.
extern "C" {
[[gnu::weak]] void __sanitizer_start_switch_fiber(void** fake_stack, const void* stack, size_t bytes);
[[gnu::weak]] void __sanitizer_finish_switch_fiber(void* fake_stack, const void** last_stack, size_t* bytes);
[[gnu::weak]] void __asan_unpoison_memory_region(const volatile void* memory, size_t bytes);
[[gnu::weak]] void* __tsan_get_current_fiber();
[[gnu::weak]] void* __tsan_create_fiber(unsigned flags);
[[gnu::weak]] void __tsan_destroy_fiber(void* fiber);
[[gnu::weak]] void __tsan_switch_to_fiber(void* fiber, unsigned flags);
}

namespace weft::rpc::detail {
namespace {

/// As much as a thread has. Only the pages that are used take memory.
constexpr size_t kStackBytes = size_t{8} << 20;
/// The lowest part is inaccessible, so that an overflow is a crash and corrupts nothing.
constexpr size_t kGuardBytes = size_t{64} << 10;

/// The C++ runtime's record of the exceptions that a thread is handling, as the Itanium ABI defines it.
struct HandledExceptions {
  void* caught = nullptr;
  unsigned uncaught = 0;
};

thread_local Fiber* resumed_fiber = nullptr;

}  // namespace

Fiber::Fiber()
    : mapping_(static_cast<std::byte*>(mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0))) {
  if (mapping_ == MAP_FAILED || mprotect(mapping_, kGuardBytes, PROT_NONE) != 0) {
    const std::string reason = std::strerror(errno);
    if (mapping_ != MAP_FAILED) munmap(mapping_, kStackBytes);
    fail("the system refused a stack for one more call: {}. Return the future of a nested call, and don't wait for it.",
         reason);
  }
  madvise(mapping_, kStackBytes, MADV_NOHUGEPAGE);
  own_.stack = mapping_;
  own_.stack_bytes = kStackBytes;
  if (__tsan_create_fiber != nullptr) own_.tsan_fiber = __tsan_create_fiber(0);
  getcontext(&own_.registers);
  own_.registers.uc_stack = {.ss_sp = mapping_, .ss_size = kStackBytes};
  makecontext(&own_.registers, enter, 0);
}

Fiber::~Fiber() {
  resume();  // With no function it leaves for good, which lets ASan free what it keeps for the stack.
  if (__tsan_destroy_fiber != nullptr) __tsan_destroy_fiber(own_.tsan_fiber);
  // The few frames of `enter` never return, so ASan still has its marks on the top of the stack.
  if (__asan_unpoison_memory_region != nullptr) {
    __asan_unpoison_memory_region(mapping_ + kStackBytes - kGuardBytes, kGuardBytes);
  }
  munmap(mapping_, kStackBytes);
}

bool Fiber::resume() {
  resumed_fiber = this;
  jump(caller_, own_);
  return std::exchange(finished_, false);
}

std::exception_ptr Fiber::take_error() { return std::exchange(error_, nullptr); }

void Fiber::enter() {
  Fiber& fiber = *resumed_fiber;
  if (__sanitizer_finish_switch_fiber != nullptr) {
    __sanitizer_finish_switch_fiber(nullptr, &fiber.caller_.stack, &fiber.caller_.stack_bytes);
  }
  while (fiber.body_) {
    try {
      std::exchange(fiber.body_, nullptr)();
    } catch (...) {
      fiber.error_ = std::current_exception();
    }
    fiber.finished_ = true;
    fiber.suspend();
  }
  jump(fiber.own_, fiber.caller_, /*for_good=*/true);
}

void Fiber::jump(Context& from, Context& to, bool for_good) {
  // Either side may be in a catch block, so each keeps its own exceptions.
  auto& handled = *reinterpret_cast<HandledExceptions*>(abi::__cxa_get_globals());
  const HandledExceptions own = std::exchange(handled, {});
  void* fake_stack = nullptr;
  if (__sanitizer_start_switch_fiber != nullptr) {
    __sanitizer_start_switch_fiber(for_good ? nullptr : &fake_stack, to.stack, to.stack_bytes);
  }
  if (__tsan_switch_to_fiber != nullptr) {
    from.tsan_fiber = __tsan_get_current_fiber();
    __tsan_switch_to_fiber(to.tsan_fiber, 0);
  }
  swapcontext(&from.registers, &to.registers);
  if (__sanitizer_finish_switch_fiber != nullptr) {
    __sanitizer_finish_switch_fiber(fake_stack, &to.stack, &to.stack_bytes);
  }
  handled = own;
}

}  // namespace weft::rpc::detail
