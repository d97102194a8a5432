#include "weft/launch/rendezvous.h"

#include <sys/random.h>

#include <map>
#include <numeric>
#include <sstream>

#include "weft/mesh/patience.h"

// torchrun's store outlives a restart, so any key in it may be left over from processes that have died. The ranks
// therefore agree on a new prefix for their keys before they trust anything:
//
// 1. Each rank writes a new random name under "hello/<rank>".
// 2. Rank 0 draws a random prefix, and writes it under "answer/<name>" for every name that it finds, old or new.
// 3. Each rank reads the answer to its own name, which can only be from this attempt, and registers under the prefix.
// 4. Once all have registered, rank 0 writes the list of them all, the roster, and the others read it.

namespace weft::detail::process {
namespace {

/// If some ranks never arrive, rank 0 writes this character and an error message in place of the roster.
constexpr char kErrorMark = '!';

class Rendezvous {
 public:
  Rendezvous(Store& store, const Assignment& assignment, const Member& self, Seconds timeout)
      : store_(store), assignment_(assignment), self_(self), timeout_(timeout), deadline_(deadline_after(timeout)) {}

  Roster run() {
    const std::string roster = assignment_.rank == 0 ? lead() : join();
    if (roster.starts_with(kErrorMark)) fail("{}", roster.substr(1));
    return {.prefix = prefix_, .members = parse(roster), .rank = assignment_.rank, .rank_lock_key = rank_lock_key_};
  }

 private:
  /// Calls `request` once the store is up, and starts again if the store goes away. That happens when a program
  /// launches twice, and this rank reaches the first launch's store just before it closes.
  template <class Request>
  void reach_store(const Request& request) {
    std::string trouble;
    const bool reached = retry_until(deadline_, [&] {
      try {
        lock_rank();
        request();
        return true;
      } catch (const StoreUnreachable& error) {
        trouble = error.what();
        if (patience_.runs_out(now() - start_)) warn_of_missing({0}, fmt::format(" It {}.", trouble));
        return false;
      }
    });
    check(reached, "rank 0 never arrived: for {:g} s, rank {} {}. Check the master address and port, and any firewall.",
          timeout_.count(), assignment_.rank, trouble);
  }

  /// Makes it an error for two processes to claim the same rank. That needs a store with no keys of an earlier job.
  void lock_rank() {
    store_.get("hello", deadline_);  // Any request connects, and so finds out whether the store is fresh.
    if (!store_.fresh()) return;
    scope_ = fmt::format("{}/", assignment_.attempt);
    rank_lock_key_ = fmt::format("{}rank-lock/{}", scope_, assignment_.rank);
    const std::string claimant = fmt::format("process {} on {} ({})", getpid(), self_.host, self_.address);
    const std::string holder = store_.claim(rank_lock_key_, claimant, deadline_);
    check(holder == claimant,
          "rank {} of this job is taken, by {}. Give each host its own node rank, and each job its own port or id.",
          assignment_.rank, holder);
  }

  std::string lead() {
    reach_store([] {});
    prefix_ = unique_name() + "/";
    register_member();
    std::vector<int> missing = all_ranks();
    std::map<int, std::string> registered, answered;
    const auto has_registered = [&](int rank) {
      if (const auto member = store_.get(member_key(rank), deadline_)) return registered.emplace(rank, *member).second;
      const auto name = store_.get(hello_key(rank), deadline_);
      if (name && std::exchange(answered[rank], *name) != *name) store_.set(answer_key(*name), prefix_, deadline_);
      return false;
    };
    const bool complete = retry_until(deadline_, [&] {
      std::erase_if(missing, has_registered);
      if (!missing.empty() && patience_.runs_out(now() - start_)) warn_of_missing(missing);
      return missing.empty();
    });

    std::string roster;
    for (const auto& [rank, member] : registered) roster += member;
    if (!complete) roster = error_for_missing(missing);
    store_.set(prefix_ + "roster", roster, deadline_);
    // The store may end with this process, so the others are given a moment to read the error.
    if (!complete) std::this_thread::sleep_for(Seconds(0.2));
    return roster;
  }

  std::string join() {
    reach_store([&] {
      const std::string name = unique_name();
      store_.set(hello_key(assignment_.rank), name, deadline_);
      const auto answer = [&] {
        if (patience_.runs_out(now() - start_)) warn_of_missing({0});
        return store_.get(answer_key(name), deadline_);
      };
      prefix_ = retry_until(deadline_, answer).value_or("");
    });
    if (prefix_.empty()) return error_for_missing({0});
    register_member();
    if (auto roster = store_.await(prefix_ + "roster", deadline_)) return *std::move(roster);
    std::vector<int> missing = all_ranks();
    std::erase_if(missing, [&](int rank) { return store_.get(member_key(rank)).has_value(); });
    return error_for_missing(missing.empty() ? std::vector{0} : missing);
  }

  void register_member() {
    store_.set(member_key(assignment_.rank), fmt::format("{}\n{}\n{}\n", self_.host, self_.address, self_.cores),
               deadline_);
  }

  static std::vector<Member> parse(const std::string& roster) {
    std::vector<Member> members;
    std::istringstream lines(roster);
    for (Member m; getline(lines, m.host) && getline(lines, m.address) && getline(lines, m.cores);) {
      members.push_back(m);
    }
    return members;
  }

  /// Variables that are left over from another job, or that a scheduler has set for its own ends, look like a
  /// launcher's.
  void warn_of_missing(const std::vector<int>& ranks, const std::string& trouble = "") const {
    const auto& [rank_variable, size_variable] = assignment_.variables;
    const std::string line = fmt::format(
        "warning: waiting up to {:g} s for {} to start, since {} and {} make this process rank {} of {}.{} If it is "
        "the only one, unset {}, and its ranks will be threads.\n",
        timeout_.count(), name_ranks(ranks), rank_variable, size_variable, assignment_.rank, assignment_.world_size,
        trouble, size_variable);
    std::fputs(line.c_str(), stderr);
  }

  std::string error_for_missing(const std::vector<int>& ranks) const {
    const bool hidden = !assignment_.one_host && assignment_.rendezvous_folder.empty() &&
                        assignment_.store_address().is_on_this_host_only();
    return fmt::format("{}{} of {} never arrived in {:g} s. {}", kErrorMark, name_ranks(ranks), assignment_.world_size,
                       timeout_.count(),
                       hidden
                           ? fmt::format("Here the master address \"{}\" is loopback, which other hosts can't reach.",
                                         assignment_.master_host)
                           : "Check that every process was started, or raise the timeout.");
  }

  std::vector<int> all_ranks() const {
    std::vector<int> ranks(assignment_.world_size);
    std::iota(ranks.begin(), ranks.end(), 0);
    return ranks;
  }

  std::string hello_key(int rank) const { return fmt::format("{}hello/{}", scope_, rank); }
  std::string member_key(int rank) const { return fmt::format("{}member/{}", prefix_, rank); }
  static std::string answer_key(const std::string& name) { return "answer/" + name; }

  Store& store_;
  const Assignment& assignment_;
  const Member& self_;
  const Seconds timeout_;
  const Deadline deadline_;
  const Deadline start_ = now();
  /// In a large job, most ranks leave it to the first few to say that rank 0 is late.
  Patience patience_{assignment_.rank < Patience::kSpeakingRanks ? 3.0 : 30.0};
  std::string scope_, rank_lock_key_, prefix_;
};

/// Renumbers the ranks so that each host's are consecutive. The mesh's last axis, which has the most traffic, then
/// stays within a host.
void group_by_host(Roster& roster) {
  std::map<std::pair<std::string, std::string>, int> first_rank_on_host;
  std::vector<std::pair<int, int>> order;
  for (int rank = 0; const Member& member : roster.members) {
    order.emplace_back(first_rank_on_host.try_emplace({member.host, member.address}, rank).first->second, rank);
    ++rank;
  }
  std::ranges::sort(order);
  const Roster original = roster;
  for (int rank = 0; rank < std::ssize(order); ++rank) {
    roster.members[rank] = original.members[order[rank].second];
    if (order[rank].second == original.rank) roster.rank = rank;
  }
}

}  // namespace

Roster rendezvous(Store& store, const Assignment& assignment, const Member& self, Seconds timeout) {
  Roster roster = Rendezvous(store, assignment, self, timeout).run();
  group_by_host(roster);
  return roster;
}

std::string unique_name() {
  uint64_t bits = 0;
  check(getrandom(&bits, sizeof bits, 0) == sizeof bits, "the system gave no random numbers.");
  return fmt::format("{:016x}", bits);
}

}  // namespace weft::detail::process
