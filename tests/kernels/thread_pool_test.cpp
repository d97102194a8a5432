#include "weft/kernels/cpu/thread_pool.h"

#include <gtest/gtest.h>

#include <latch>
#include <limits>

namespace weft::detail::cpu {
namespace {

TEST(ThreadPool, RunsEachTaskOnceBeforeItReturns) {
  for (const bool spin : {false, true}) {
    ThreadPool pool(3, spin);
    for (int round = 0; round < 200; ++round) {
      std::vector<int> runs(round % 9);
      pool.run(std::ssize(runs), [&](int64_t task, int /*thread*/) { ++runs[task]; });
      ASSERT_EQ(runs, std::vector(runs.size(), 1));
    }
  }
}

TEST(ThreadPool, RunsTasksAtTheSameTimeOnNumberedThreads) {
  ThreadPool pool(4, false);
  std::latch all_started(4);
  std::vector<int> tasks_by_thread(4);
  pool.run(4, [&](int64_t /*task*/, int thread) {
    ++tasks_by_thread[thread];
    all_started.arrive_and_wait();
  });
  EXPECT_EQ(tasks_by_thread, std::vector(4, 1));
}

TEST(ThreadPool, LeavesTheCallersDenormalsAlone) {
  ThreadPool(1, false).run(1, [](int64_t /*task*/, int /*thread*/) {});
  const volatile float least = std::numeric_limits<float>::min();
  EXPECT_GT(least / 4, 0);
}

}  // namespace
}  // namespace weft::detail::cpu
