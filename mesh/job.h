#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <string>
#include <vector>

#include "weft/mesh/communicator.h"
#include "weft/mesh/patience.h"

namespace weft::detail {

/// The `what()` of an exception, or a sentence for one that has none.
std::string message_of(const std::exception_ptr& error);

/// What this process knows about the ranks of one launch: whether any has failed, and which have returned. Every wait
/// for a peer looks here, so that one rank's error ends them all. Any thread may call it.
class Job {
 public:
  explicit Job(int size) : ranks_(size) {}

  int size() const { return static_cast<int>(ranks_.size()); }

  /// Marks the job as failed, which ends every wait. Only the first error is kept, since later ones follow from it.
  void record_error(const std::exception_ptr& error);
  /// The same for an Error with `message`. If a rank later records this message again with a prefix, such as
  /// "step 3: ", `rethrow` throws that longer one.
  void record_error(const std::string& message);
  /// Records `message`, and throws the job's first error.
  [[noreturn]] void throw_error(const std::string& message);

  bool failed() const { return failed_; }
  /// The first error's message. Call it only once the job has failed.
  const std::string& message() const { return message_; }
  /// Throws an Error with the first error's message, if there was one.
  void check() const;
  /// Throws the first error itself, if there was one.
  void rethrow() const;

  /// Notes that a rank has finished its work. It will start no more collectives, so peers should stop waiting for it.
  void mark_returned(int rank);
  bool has_returned(int rank) const { return ranks_[rank].returned; }

  /// To wait for a condition, a rank reads `wakeups`, tests the condition, and then passes what it read to `sleep`.
  /// If `wake` was called in between, `sleep` returns at once.
  uint64_t wakeups(int rank) const { return ranks_[rank].wakeups; }
  void sleep(int rank, uint64_t wakeups_seen, Deadline deadline);
  void wake(int rank);

  /// For every wait for a peer.
  Patience& patience() const { return patience_; }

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
  mutable Patience patience_;
  mutable std::mutex mutex_;
  std::atomic<bool> failed_ = false;  ///< Once set, the message never changes.
  std::string message_;
  std::exception_ptr error_;
  bool takes_context_ = false;
};

}  // namespace weft::detail
