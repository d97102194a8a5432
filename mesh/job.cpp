#include "weft/mesh/job.h"

#include "weft/runtime/error.h"

namespace weft::detail {

std::string message_of(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& known) {
    return known.what();
  } catch (...) {
    return "a rank threw something that is not a std::exception.";
  }
}

void Job::record(const std::exception_ptr& error, bool takes_context) {
  const std::string message = message_of(error);
  const std::lock_guard lock(mutex_);
  const bool adds_context = takes_context_ && message.size() > message_.size() && message.ends_with(message_);
  if (failed_ && !adds_context) return;
  error_ = error;
  takes_context_ = takes_context;
  if (failed_) return;
  message_ = message;
  failed_ = true;
  wake_all();
}

void Job::record_error(const std::exception_ptr& error) { record(error, false); }

void Job::record_error(const std::string& message) { record(std::make_exception_ptr(Error(message)), true); }

void Job::throw_error(const std::string& message) {
  record_error(message);
  throw Error(message_);
}

void Job::check() const {
  if (failed_) throw Error(message_);
}

void Job::rethrow() const {
  const std::lock_guard lock(mutex_);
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

}  // namespace weft::detail
