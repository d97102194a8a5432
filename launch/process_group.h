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

namespace weft::process {

/// This process among all those of its job. A thread of its own raises the alarm in the store when `job()` fails here,
/// and fails `job()` when another rank raises it; ranks then answer a roll call, which shows who has gone.
class ProcessGroup {
 public:
  /// Meets the other ranks, and throws unless they all give the same `settings`, a line of text.
  ProcessGroup(const Assignment& assignment, const std::string& settings, Seconds timeout);

  int rank() const { return roster_.rank; }
  const std::vector<Member>& members() const { return roster_.members; }
  const Member& self() const { return members()[rank()]; }
  const std::shared_ptr<Job>& job() const { return job_; }
  const Assignment& assignment() const { return assignment_; }
  Seconds timeout() const { return timeout_; }
  /// How many ranks, this one included, may run on its cores. A launcher may have given each rank its own.
  int ranks_on_these_cores() const;
  /// Where this rank should listen for the others.
  std::string address() const;

  /// Each name is used once.
  void publish(const std::string& name, const std::string& bytes);
  std::string await(const std::string& name, int publisher);

  /// Every rank's last call. Throws the job's error, if it has one, with what the roll call found.
  void leave();

 private:
  std::string key(std::string_view name, int rank) const { return fmt::format("{}{}/{}", roster_.prefix, name, rank); }
  std::string key(std::string_view name) const { return roster_.prefix + std::string(name); }

  /// Tells the others that this rank has returned, or knows that the job has failed.
  void sign_off() { store_->set(key("signed-off", rank()), "yes"); }
  /// The ranks that have not signed off by the deadline, or by the time that `enough` returns true.
  std::vector<int> await_sign_offs(Deadline deadline, const std::function<bool()>& enough);
  void finish_in_good_order();

  void keep_watch(const std::stop_token& stop);
  /// Returns whether another rank had raised it.
  bool listen_for_alarm();
  void hold_roll_call(bool heard_alarm);
  void stop_watching();

  const Assignment assignment_;
  const Seconds timeout_;
  std::optional<StoreServer> server_;
  std::unique_ptr<Store> store_;
  Roster roster_;
  const std::shared_ptr<Job> job_;
  std::string absences_;  ///< Written by the watcher, and read once it has ended.
  std::jthread watcher_;
};

}  // namespace weft::process
