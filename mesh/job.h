#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <string>
#include <vector>

#include "weft/mesh/communicator.h"

namespace weft {

/// How the ranks of one launch stand, as far as this process knows. Any thread may call it.
class Job {
 public:
  explicit Job(int size) : ranks_(size) {}

  int size() const { return static_cast<int>(ranks_.size()); }

  /// Ends every wait. Only the first error is kept, since later ones follow from it.
  void fail(const std::exception_ptr& error);
  /// Fails with an Error. A rank may then fail with that message after some context, such as the step, which is kept.
  void note_failure(const std::string& message);
  /// Does that, and throws.
  [[noreturn]] void fail(const std::string& message);
  bool failed() const { return failed_; }
  /// The first error's, once there is one.
  const std::string& message() const { return message_; }
  /// Throws an Error with the first error's message, if there was one.
  void check() const;
  /// Throws the first error itself, if there was one.
  void rethrow() const;

  /// Notes that a rank has finished its work, so whoever waits for it to start more waits in vain.
  void mark_returned(int rank);
  bool has_returned(int rank) const { return ranks_[rank].returned; }

  /// A rank that waits reads `wakeups`, looks for what it needs, and only then sleeps: it can't miss a `wake`.
  uint64_t wakeups(int rank) const { return ranks_[rank].wakeups; }
  void sleep(int rank, uint64_t wakeups_seen, Deadline deadline);
  void wake(int rank);

 private:
  struct Rank {
    std::atomic<bool> returned = false;
    std::atomic<uint64_t> wakeups = 0;
    std::mutex mutex;
    std::condition_variable woken;
  };

  void record(const std::exception_ptr& error, bool takes_context);
  void wake_all();

  std::vector<Rank> ranks_;
  mutable std::mutex mutex_;
  std::atomic<bool> failed_ = false;  ///< Once set, the message never changes.
  std::string message_;
  std::exception_ptr error_;
  bool takes_context_ = false;
};

}  // namespace weft
