#include "weft/launch/process_group.h"

#include <sched.h>

#include <numeric>

#include "weft/mesh/agreement.h"

namespace weft::detail::process {
namespace {

/// How often the store is asked whether another rank has failed.
constexpr Seconds kWatchPeriod(0.1);
/// After a failure, a rank that has not reported within this time counts as dead.
constexpr Seconds kTimeToAnswer(1.5);
/// How long rank 0, which may be serving the store, then stays for the others to read which ranks those are.
constexpr Seconds kTimeToRead(0.2);

/// The address that routes to the master, unless the user chose an interface.
std::string own_address(const Assignment& assignment) {
  if (!assignment.interface.empty()) return Address::of_interface(assignment.interface).host();
  if (assignment.one_host || !assignment.master_host.empty()) return assignment.store_address().route().host();
  return Address::resolve(host_name()).value_or(Address::loopback()).host();
}

/// A hash of the cores that this process may run on.
std::string own_cores() {
  cpu_set_t cores{};
  sched_getaffinity(0, sizeof cores, &cores);
  return std::to_string(std::hash<std::string_view>()({reinterpret_cast<const char*>(&cores), sizeof cores}));
}

bool is_loopback(const Member& member) { return Address(member.address, 0).is_on_this_host_only(); }

}  // namespace

ProcessGroup::ProcessGroup(const Assignment& assignment, const std::string& settings, Seconds timeout)
    : assignment_(assignment), timeout_(timeout), job_(std::make_shared<Job>(assignment.world_size)) {
  if (assignment.rendezvous_folder.empty()) {
    const Address address = assignment.store_address();
    if (assignment.rank == 0 && !assignment.launcher_has_store) server_.emplace(address, assignment.job);
    store_ = make_tcp_store(address, assignment.job);
  } else {
    store_ = make_file_store(assignment.rendezvous_folder, assignment.job);
  }
  roster_ = rendezvous(*store_, assignment, {host_name(), own_address(assignment), own_cores(), settings}, timeout);
  watcher_ = std::jthread([this](const std::stop_token& stop) { watch_for_failure(stop); });

  const std::string& first = members()[0].settings;
  const auto other = std::ranges::find_if(members(), [&](const Member& member) { return member.settings != first; });
  if (other == members().end()) return;
  const int other_rank = static_cast<int>(other - members().begin());
  job_->record_error(describe_difference("the mesh", 0, first, other_rank, other->settings));
  leave();
}

int ProcessGroup::ranks_on_these_cores() const {
  return static_cast<int>(std::ranges::count_if(
      members(), [&](const Member& member) { return member.host == self().host && member.cores == self().cores; }));
}

std::string ProcessGroup::address() const {
  if (!is_loopback(self())) return self().address;
  // Many systems resolve their own name to loopback, so the master's host may not know its address until now.
  const auto remote = std::ranges::find_if_not(members(), is_loopback);
  if (remote != members().end()) return Address(remote->address, kDefaultMasterPort).route().host();
  const auto elsewhere = [&](const Member& member) { return member.host != self().host; };
  check(assignment_.rendezvous_folder.empty() || std::ranges::none_of(members(), elsewhere),
        "no host's name resolves to an address that the others can reach. Set GLOO_SOCKET_IFNAME, or MASTER_ADDR.");
  return self().address;
}

void ProcessGroup::publish(const std::string& name, const std::string& bytes) {
  store_->set(key(name, rank()), bytes, deadline_after(timeout_));
}

std::string ProcessGroup::await(const std::string& name, int publisher) {
  const Deadline deadline = deadline_after(timeout_);
  auto bytes = retry_until(deadline, [&] {
    job_->check();
    return store_->get(key(name, publisher), deadline);
  });
  check(bytes.has_value(), "rank {} timed out waiting for the {} of rank {}.", rank(), name, publisher);
  return *std::move(bytes);
}

std::vector<int> ProcessGroup::await_finished_ranks(Deadline deadline, const std::function<bool()>& stop_early) {
  std::vector<int> missing(members().size());
  std::iota(missing.begin(), missing.end(), 0);
  retry_until(deadline, [&] {
    std::erase_if(missing, [&](int rank) { return store_->get(key("finished", rank)).has_value(); });
    return missing.empty() || stop_early();
  });
  return missing;
}

void ProcessGroup::leave() {
  if (!job_->failed()) leave_after_success();
  stop_watching();
  if (rank() == 0) store_->discard();
  try {
    job_->rethrow();
  } catch (const std::exception& error) {
    if (dead_ranks_message_.empty()) throw;
    fail("{} This rank saw: {}", dead_ranks_message_, error.what());
  }
}

void ProcessGroup::leave_after_success() {
  // Rank 0 may be serving the store, so it stays until all the others have reported. They stop watching first, or
  // they would take the end of the store for a failure.
  if (rank() != 0) stop_watching();
  try {
    if (!roster_.rank_lock_key.empty()) store_->erase(roster_.rank_lock_key);
    report_finished();
    if (rank() != 0) return;
    const std::vector<int> late = await_finished_ranks(deadline_after(timeout_), [&] { return job_->failed(); });
    if (late.empty()) return;
    job_->record_error(
        fmt::format("rank 0 has returned, and timed out waiting for {} to. If ranks are only slow, raise the timeout.",
                    name_ranks(late)));
  } catch (const StoreUnreachable&) {
    return;  // Whoever served the store has finished, and so has this rank. That is no error.
  }
}

void ProcessGroup::stop_watching() {
  watcher_.request_stop();
  if (watcher_.joinable()) watcher_.join();
}

void ProcessGroup::watch_for_failure(const std::stop_token& stop) {
  const std::stop_callback wake_on_stop(stop, [&] { job_->wake(rank()); });
  bool from_another_rank = false;
  for (uint64_t seen = job_->wakeups(rank()); !job_->failed(); seen = job_->wakeups(rank())) {
    const bool last_look = stop.stop_requested();
    from_another_rank = poll_for_failure();
    if (last_look && !job_->failed()) return;
    job_->sleep(rank(), seen, deadline_after(kWatchPeriod));
  }
  find_dead_ranks(from_another_rank);
}

bool ProcessGroup::poll_for_failure() {
  std::optional<std::string> failure;
  try {
    failure = store_->get(key("failure"));
    if (failure) job_->record_error(*failure);
  } catch (const StoreUnreachable& error) {
    // A store that only gives no answer may recover. If it doesn't, a collective will soon time out.
    if (error.refused) job_->record_error(fmt::format("rank {} can't go on.", rank()));
  } catch (const Error& error) {
    job_->record_error(error.what());
  }
  return failure.has_value();
}

void ProcessGroup::find_dead_ranks(bool from_another_rank) {
  std::string failure = job_->message();
  if (!failure.starts_with("rank")) failure = fmt::format("rank {} failed: {}", rank(), failure);
  bool reached_store = from_another_rank;
  try {
    const bool first = !from_another_rank && store_->claim(key("failure"), failure) == failure;
    reached_store = true;
    report_finished();
    if (first) {
      const std::vector<int> silent = await_finished_ranks(deadline_after(kTimeToAnswer), [] { return false; });
      store_->set(key("dead"), silent.empty() ? "" : name_ranks(silent) + " died, stopped or became unreachable.");
    }
    dead_ranks_message_ = store_->await(key("dead"), deadline_after(2 * kTimeToAnswer)).value_or("");
    if (rank() == 0) std::this_thread::sleep_for(kTimeToRead);
  } catch (const Error& error) {
    if (reached_store) return;
    dead_ranks_message_ =
        fmt::format("{} died, stopped or became unreachable: {}.",
                    assignment_.launcher_has_store ? "the first host's launcher" : "rank 0", error.what());
  }
}

}  // namespace weft::detail::process
