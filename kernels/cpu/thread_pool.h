#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace weft::detail::cpu {

/// One rank's threads, of which the caller is number 0. Tasks run with denormal numbers flushed to zero.
class ThreadPool {
 public:
  /// With `spin`, an idle thread polls for a moment before it sleeps.
  ThreadPool(int threads, bool spin);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  int threads() const { return static_cast<int>(helpers_.size()) + 1; }

  /// Calls body(task, thread) for each task below `count`, on whichever thread is free, and waits for them all.
  /// It allocates nothing. `body` must not throw.
  template <class Body>
  void run(int64_t count, const Body& body) {
    run_job(count, std::cref(body));
  }

 private:
  using Job = std::function<void(int64_t, int)>;

  void run_job(int64_t count, const Job& job);
  void take_tasks(int thread) noexcept;
  void stop();
  template <class Condition>
  void wait(std::condition_variable& signal, Condition condition);
  void notify(std::condition_variable& signal);

  bool spin_;
  const Job* job_ = nullptr;  ///< This and `count_` are read only by a thread that has claimed a task.
  int64_t count_ = 0;
  std::atomic<int64_t> unclaimed_ = 0;
  std::atomic<int64_t> unfinished_ = 0;
  std::atomic<bool> stopping_ = false;
  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable finished_;
  std::vector<std::thread> helpers_;
};

}  // namespace weft::detail::cpu
