#include "tests/support/allocations.h"

#include <atomic>
#include <cstdlib>
#include <new>

namespace {
thread_local int64_t allocations_of_thread = 0;
std::atomic<int64_t> allocations_of_process = 0;
}  // namespace

int64_t weft::testing::allocations_so_far() { return allocations_of_thread; }
int64_t weft::testing::allocations_of_all_threads() { return allocations_of_process; }

void* operator new(size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  ++allocations_of_thread;
  allocations_of_process.fetch_add(1, std::memory_order_relaxed);
  return std::malloc(bytes);
}

void* operator new(size_t bytes) {
  if (void* memory = operator new(bytes, std::nothrow)) return memory;
  throw std::bad_alloc();
}

void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*bytes*/) noexcept { std::free(memory); }
