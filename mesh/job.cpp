#include "weft/mesh/job.h"

#include "weft/runtime/error.h"

namespace weft {
namespace {

std::string message_of(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& known) {
    return known.what();
  } catch (...) {
    return "a rank threw something that is not a std::exception.";
  }
}

}  // namespace

void Job::fail(const std::exception_ptr& error) {
  const std::lock_guard lock(mutex_);
  if (failed_) return;
  error_ = error;
  message_ = message_of(error);
  failed_ = true;
  wake_all();
}

void Job::fail(const std::string& message) {
  fail(std::make_exception_ptr(Error(message)));
  throw Error(message_);
}

void Job::check() const {
  if (failed_) throw Error(message_);
}

void Job::rethrow() const {
  if (failed_) std::rethrow_exception(error_);
}

void Job::mark_returned(int rank) {
  ranks_[rank].returned = true;
  wake_all();
}

void Job::sleep(int rank, uint64_t wakeups_seen, Deadline deadline) {
  Rank& sleeper = ranks_[rank];
  std::unique_lock lock(sleeper.mutex);
  sleeper.woken.wait_until(lock, deadline, [&] { return sleeper.wakeups != wakeups_seen; });
}

void Job::wake(int rank) {
  Rank& sleeper = ranks_[rank];
  {
    const std::lock_guard lock(sleeper.mutex);
    ++sleeper.wakeups;
  }
  sleeper.woken.notify_one();
}

void Job::wake_all() {
  for (int rank = 0; rank < size(); ++rank) wake(rank);
}

}  // namespace weft
