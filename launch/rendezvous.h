#pragma once

#include <string>
#include <vector>

#include "weft/launch/environment.h"
#include "weft/launch/store/store.h"

namespace weft::detail::process {

/// What one process tells the others about itself. Each field is one line of text.
struct Member {
  std::string host;     ///< Its host's name.
  std::string address;  ///< Where other ranks can reach it.
  std::string cores;    ///< Equal for processes that may run on the same cores.

  bool shares_host_with(const Member& other) const { return host == other.host && address == other.address; }
};

/// All the processes of one attempt at a job.
struct Roster {
  /// A prefix for keys that no other attempt has used.
  std::string prefix;
  /// By rank. Each host's ranks are consecutive, even where the launcher dealt them out in turn.
  std::vector<Member> members;
  int rank = 0;
  /// Until this key is erased, no other process can claim this one's rank. Empty if the store has no such locks.
  std::string rank_lock_key;
};

/// Waits until all the ranks of the job have called it. Keys that an earlier attempt left in the store do no harm.
/// After a few seconds it warns of the ranks that are missing, and once `timeout` has passed it throws.
Roster rendezvous(Store& store, const Assignment& assignment, const Member& self, Seconds timeout);

/// Letters and digits that no other call, in any process, returns.
std::string unique_name();

}  // namespace weft::detail::process
