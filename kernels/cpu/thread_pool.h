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

  /// Calls body(task, thread) for each task below `count`, and waits for them all. It allocates nothing. `body` must
  /// not throw.
  ///
  /// Each thread starts on its own share of consecutive tasks, and then helps with the others'. Where kernels number
  /// their tasks by rows, a thread so finds in its own cache what the last kernel wrote.
  template <class Body>
  void run(int64_t count, const Body& body) {
    run_job(count, std::cref(body));
  }

 private:
  using Job = std::function<void(int64_t, int)>;

  struct alignas(64) Share {
    std::atomic<int64_t> unclaimed = 0;
    int64_t end = 0;  ///< This and `job_` are read only by a thread that has claimed a task.
  };

  void run_job(int64_t count, const Job& job);
  void take_tasks(int thread) noexcept;
  void stop();
  template <class Condition>
  void wait(std::condition_variable& signal, Condition condition);
  void notify(std::condition_variable& signal);

  bool spin_;
  const Job* job_ = nullptr;
  std::vector<Share> shares_;
  std::atomic<uint64_t> jobs_posted_ = 0;
  std::atomic<int64_t> unfinished_ = 0;
  std::atomic<bool> stopping_ = false;
  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable finished_;
  std::vector<std::thread> helpers_;
};

}  // namespace weft::detail::cpu
