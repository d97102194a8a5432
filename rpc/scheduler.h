#pragma once

#include <deque>
#include <list>
#include <map>

#include "weft/mesh/communicator.h"
#include "weft/rpc/fiber.h"
#include "weft/runtime/recorder.h"

namespace weft::rpc::detail {

class Wait;

/// Runs a worker's tasks, which are the calls that it serves and its futures' callbacks, one at a time on its thread.
/// Each has a stack of its own, so one that waits holds up no other, and they may finish in any order.
///
/// A task has a level, which is one more than that of the task that made its call. Only so many tasks of each level run
/// at once, and the rest are queued. A nested call has a higher level, so it is never queued behind those that wait for
/// it.
class Scheduler {
 public:
  static constexpr int kMaxTasksPerLevel = 256;

  explicit Scheduler(weft::detail::Recorder& recorder) : recorder_(recorder) {}

  void add(uint32_t level, std::function<void()> body) { queued_.emplace(level, std::move(body)); }
  bool can_run() const { return !ready_.empty() || next_to_start() != queued_.end(); }
  /// Runs one task until it finishes or waits. Call it outside any task, and only if `can_run`.
  void run_one();
  /// Called by the running task. It returns once that task's Wait is over, or throws if the tasks are cancelled.
  void suspend();
  /// Unwinds the tasks that are waiting. Call it before the destructor, while all that they use is still there.
  void cancel();

  bool cancelled() const { return cancelled_; }
  bool idle() const { return queued_.empty() && started_.empty(); }
  bool in_task() const { return running_.has_value(); }
  /// Of the running task, or 0 outside any.
  uint32_t level() const { return running_ ? (*running_)->level : 0; }
  /// How many different levels have a task that has started. It grows with each call that a recursion nests here.
  size_t depth() const { return started_by_level_.size(); }

  /// The earlier of `deadline` and the first limit of a Wait. If anything is polling, it is in the past.
  Deadline first_limit(Deadline deadline) const;
  /// Ends the waits whose limits have been `reached`. If `quiet`, no message is left, and that ends the polls too.
  void end_waits(Deadline reached, bool quiet);

 private:
  friend class Wait;

  struct Task {
    uint32_t level;
    std::unique_ptr<Fiber> fiber;
  };
  using TaskHandle = std::list<Task>::iterator;
  /// By level, highest first, and then in their order of arrival.
  using Queue = std::multimap<uint32_t, std::function<void()>, std::greater<>>;

  Queue::const_iterator next_to_start() const;
  TaskHandle start(Queue::node_type entry);
  /// Returns what the task threw, if it has finished so.
  std::exception_ptr resume(TaskHandle task);

  weft::detail::Recorder& recorder_;
  Queue queued_;
  std::list<Task> started_;
  std::map<uint32_t, int> started_by_level_;
  std::deque<TaskHandle> ready_;  ///< Those whose waits are over.
  std::optional<TaskHandle> running_;
  std::vector<std::unique_ptr<Fiber>> spare_fibers_;
  std::multimap<Deadline, Wait*> limits_;
  std::vector<Wait*> polls_;
  bool cancelled_ = false;
};

/// One wait of the running task, or of the worker's body if there is none.
class Wait {
 public:
  /// It ends by itself at `limit`, and a poll also as soon as no message is left.
  Wait(Scheduler& scheduler, Deadline limit, bool is_poll = false);
  Wait(const Wait&) = delete;
  Wait& operator=(const Wait&) = delete;
  ~Wait() { withdraw(); }

  /// Lets the waiter go on. Later calls do nothing.
  void end();
  bool over() const { return over_; }

 private:
  void withdraw();

  Scheduler& scheduler_;
  std::optional<Scheduler::TaskHandle> task_;
  std::multimap<Deadline, Wait*>::iterator limit_;
  bool over_ = false;
};

}  // namespace weft::rpc::detail
