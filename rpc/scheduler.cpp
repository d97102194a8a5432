#include "weft/rpc/scheduler.h"

#include "weft/runtime/error.h"
#include "weft/runtime/scope_exit.h"

namespace weft::rpc::detail {
namespace {

constexpr size_t kMaxSpareFibers = 16;

/// Calls `give_way`, during which other code runs. That code must neither see nor change what the scopes on this stack
/// have set: the current module, a TrainingMode, or a LossTerms.
template <class Function>
auto with_scopes_set_aside(weft::detail::Recorder& recorder, const Function& give_way) {
  const weft::detail::ContextGuard context(recorder, "", {});
  const weft::detail::ScopeExit restore([&, source = recorder.random_source(), terms = recorder.loss_terms()] {
    recorder.set_random_source(source);
    recorder.set_loss_terms(terms);
  });
  recorder.set_random_source(nullptr);
  recorder.set_loss_terms(nullptr);
  return give_way();
}

}  // namespace

Scheduler::Queue::const_iterator Scheduler::next_to_start() const {
  auto entry = queued_.begin();
  for (; entry != queued_.end(); entry = queued_.upper_bound(entry->first)) {
    const auto started = started_by_level_.find(entry->first);
    if (started == started_by_level_.end() || started->second < kMaxTasksPerLevel) break;
  }
  return entry;
}

Scheduler::TaskHandle Scheduler::start(Queue::node_type entry) {
  if (spare_fibers_.empty()) spare_fibers_.push_back(std::make_unique<Fiber>());
  const auto task = started_.insert(started_.end(), {entry.key(), std::move(spare_fibers_.back())});
  spare_fibers_.pop_back();
  task->fiber->assign(std::move(entry.mapped()));
  ++started_by_level_[task->level];
  return task;
}

std::exception_ptr Scheduler::resume(TaskHandle task) {
  running_ = task;
  const bool finished = with_scopes_set_aside(recorder_, [&] { return task->fiber->resume(); });
  running_.reset();
  if (!finished) return nullptr;
  std::exception_ptr error = task->fiber->take_error();
  if (--started_by_level_[task->level] == 0) started_by_level_.erase(task->level);
  if (spare_fibers_.size() < kMaxSpareFibers) spare_fibers_.push_back(std::move(task->fiber));
  started_.erase(task);
  return error;
}

void Scheduler::run_one() {
  if (ready_.empty()) ready_.push_back(start(queued_.extract(next_to_start())));
  const TaskHandle task = ready_.front();
  ready_.pop_front();
  if (const std::exception_ptr error = resume(task)) std::rethrow_exception(error);
}

void Scheduler::suspend() {
  if (!cancelled_) with_scopes_set_aside(recorder_, [&] { (*running_)->fiber->suspend(); });
  check(!cancelled_, "this worker is ending, so what it waits for will never come.");
}

void Scheduler::cancel() {
  cancelled_ = true;
  while (!started_.empty()) resume(std::prev(started_.end()));
}

Deadline Scheduler::first_limit(Deadline deadline) const {
  if (!polls_.empty()) return {};
  return limits_.empty() ? deadline : std::min(deadline, limits_.begin()->first);
}

void Scheduler::end_waits(Deadline reached, bool quiet) {
  while (!limits_.empty() && limits_.begin()->first <= reached) limits_.begin()->second->end();
  while (quiet && !polls_.empty()) polls_.front()->end();
}

Wait::Wait(Scheduler& scheduler, Deadline limit, bool is_poll)
    : scheduler_(scheduler), task_(scheduler.running_), limit_(scheduler.limits_.emplace(limit, this)) {
  if (is_poll) scheduler.polls_.push_back(this);
}

void Wait::end() {
  if (!over_ && task_) scheduler_.ready_.push_back(*task_);
  withdraw();
}

void Wait::withdraw() {
  if (std::exchange(over_, true)) return;
  scheduler_.limits_.erase(limit_);
  std::erase(scheduler_.polls_, this);
}

}  // namespace weft::rpc::detail
