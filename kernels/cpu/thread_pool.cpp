#include "weft/kernels/cpu/thread_pool.h"

#ifdef __x86_64__
#include <pmmintrin.h>
#endif

#include <chrono>
#include <system_error>
#include <utility>

#include "weft/runtime/dtype.h"
#include "weft/runtime/error.h"

namespace weft::detail::cpu {
namespace {

/// Long enough to span the gap between two kernels, since waking a thread costs as much as a small kernel.
constexpr std::chrono::microseconds kSpinTime{300};

#ifdef __x86_64__
/// Decayed moments and tiny probabilities are denormal, and x86 takes up to a hundred times as long over those.
class FlushDenormals {
 public:
  FlushDenormals() { _mm_setcsr(outer_ | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;
  ~FlushDenormals() { _mm_setcsr(outer_); }

 private:
  unsigned outer_ = _mm_getcsr();
};

void relax() { _mm_pause(); }
#else
struct FlushDenormals {};

void relax() {}
#endif

}  // namespace

ThreadPool::ThreadPool(int threads, bool spin) : spin_(spin), shares_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      helpers_.emplace_back([this, thread] {
        for (uint64_t seen = 0; !stopping_;) {
          wait(posted_, [&] { return jobs_posted_ != seen || stopping_; });
          seen = jobs_posted_;
          take_tasks(thread);
        }
      });
    }
  } catch (const std::system_error& error) {
    stop();
    fail("could not start {} threads for a rank ({}); ask for fewer.", threads, error.what());
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  notify(posted_);
  for (std::thread& helper : helpers_) helper.join();
}

void ThreadPool::run_job(int64_t count, const Job& job) {
  if (count <= 1 || helpers_.empty()) {
    [[maybe_unused]] const FlushDenormals flush;
    for (int64_t task = 0; task < count; ++task) job(task, 0);
    return;
  }
  job_ = &job;
  unfinished_ = count;
  int64_t begin = 0, filled = 0;
  for (Share& share : shares_) {
    share.end = ceil_div(count * ++filled, std::ssize(shares_));
    share.unclaimed = share.end - std::exchange(begin, share.end);
  }
  ++jobs_posted_;
  notify(posted_);
  take_tasks(0);
  wait(finished_, [&] { return unfinished_ == 0; });
}

void ThreadPool::take_tasks(int thread) noexcept {
  [[maybe_unused]] const FlushDenormals flush;
  for (size_t turn = 0; turn < shares_.size(); ++turn) {
    Share& share = shares_[(thread + turn) % shares_.size()];
    for (int64_t left = share.unclaimed; left > 0;) {
      if (!share.unclaimed.compare_exchange_weak(left, left - 1)) continue;
      (*job_)(share.end - left, thread);
      if (--unfinished_ == 0 && thread != 0) notify(finished_);
      left = share.unclaimed;
    }
  }
}

template <class Condition>
void ThreadPool::wait(std::condition_variable& signal, Condition condition) {
  if (spin_) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (!condition() && std::chrono::steady_clock::now() < deadline) relax();
  }
  if (condition()) return;
  std::unique_lock lock(mutex_);
  signal.wait(lock, condition);
}

void ThreadPool::notify(std::condition_variable& signal) {
  // A waiter holds the mutex from its last look at the condition until it sleeps, so it can't miss this.
  const std::lock_guard lock(mutex_);
  signal.notify_all();
}

}  // namespace weft::detail::cpu
