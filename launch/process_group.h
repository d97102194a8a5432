#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "weft/launch/rendezvous.h"
#include "weft/launch/store/store_server.h"
#include "weft/mesh/job.h"

namespace weft::detail::process {

/// How long a process that already has an error waits for the other ranks to arrive, so that it can tell them.
inline constexpr Seconds kTimeToMeet(10);

/// This process's place in a job of processes, from the rendezvous until it leaves.
///
/// It also spreads failures. A background thread writes to the store when `job()` fails here, and fails `job()` when
/// another rank has written there. Every rank that learns of the failure then reports back. Those that don't report
/// have died or can't be reached, and the error names them.
class ProcessGroup {
 public:
  /// Meets the other ranks.
  ProcessGroup(const Assignment& assignment, Seconds timeout);
  ~ProcessGroup();

  /// Fails the job unless this rank's `description` of the mesh, a line of text, is the same as rank 0's.
  void check_same_mesh(const std::string& description);

  int rank() const { return roster_.rank; }
  const std::vector<Member>& members() const { return roster_.members; }
  const Member& self() const { return members()[rank()]; }
  const std::shared_ptr<Job>& job() const { return job_; }
  const Assignment& assignment() const { return assignment_; }
  Seconds timeout() const { return timeout_; }
  /// How many ranks, this one included, share the cores that it may run on. A launcher may give each rank its own.
  int ranks_on_these_cores() const;
  /// The numeric address on which this rank should listen for the others.
  std::string address() const;

  /// Stores `bytes` for the other ranks to `await`. A rank may use each name once.
  void publish(const std::string& name, const std::string& bytes);
  std::string await(const std::string& name, int publisher);

  /// Ends this rank's part in the job. Throws the job's error, if it has one, along with the ranks that have died.
  void leave();
  /// For after `leave` has thrown. Every rank calls it, and one of them prints its `message`. None returns before that,
  /// since a launcher may kill all the ranks as soon as one exits.
  void print_once(const std::string& message, const std::function<void(const std::string&)>& print);

 private:
  std::string key(std::string_view name, int rank) const { return fmt::format("{}{}/{}", roster_.prefix, name, rank); }
  std::string key(std::string_view name) const { return roster_.prefix + std::string(name); }

  /// Tells the others that this rank has returned, or knows that the job has failed.
  void report_finished() { store_->set(key("finished", rank()), "yes"); }
  /// Returns the ranks that have not set their key `name` by the deadline, or by the time that `stop_early` is true.
  std::vector<int> await_ranks(std::string_view name, Deadline deadline, const std::function<bool()>& stop_early = {});
  void leave_after_success();

  void watch_for_failure(const std::stop_token& stop);
  /// Fails the job if the store holds another rank's failure, or has gone. Returns whether it held a failure.
  bool poll_for_failure();
  /// Tells the other ranks of the failure, unless it came from one of them, and learns which ranks don't answer.
  void find_dead_ranks(bool from_another_rank);
  void stop_watching();

  const Assignment assignment_;
  const Seconds timeout_;
  std::optional<StoreServer> server_;
  std::unique_ptr<Store> store_;
  Roster roster_;
  const std::shared_ptr<Job> job_;
  // The watcher writes these three, and they are read once it has ended.
  std::string dead_ranks_message_;
  bool others_know_ = false;   ///< Whether the job's failure is in the store.
  bool failed_first_ = false;  ///< Whether it is this rank's.
  std::jthread watcher_;
};

}  // namespace weft::detail::process
