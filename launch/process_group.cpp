#include "weft/launch/process_group.h"

#include <sched.h>

#include <numeric>

#include "weft/mesh/agreement.h"

namespace weft::process {
namespace {

constexpr Seconds kWatchPeriod(0.1), kTimeToAnswer(1.5), kTimeToRead(0.2);

/// The address that routes to the master, unless the user chose an interface.
std::string own_address(const Assignment& assignment) {
  if (!assignment.interface.empty()) return Address::of_interface(assignment.interface).host();
  if (assignment.one_host || !assignment.master_host.empty()) return assignment.store_address().route().host();
  return Address::resolve(host_name()).value_or(Address::loopback()).host();
}

std::string own_cores() {
  cpu_set_t cores{};
  sched_getaffinity(0, sizeof cores, &cores);
  return std::to_string(std::hash<std::string_view>()({reinterpret_cast<const char*>(&cores), sizeof cores}));
}

bool is_loopback(const Member& member) { return Address::resolve(member.address)->is_on_this_host_only(); }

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
  watcher_ = std::jthread([this](const std::stop_token& stop) { keep_watch(stop); });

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
  if (remote != members().end()) return Address::resolve(remote->address, kDefaultMasterPort)->route().host();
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

std::vector<int> ProcessGroup::await_sign_offs(Deadline deadline, const std::function<bool()>& enough) {
  std::vector<int> missing(members().size());
  std::iota(missing.begin(), missing.end(), 0);
  retry_until(deadline, [&] {
    std::erase_if(missing, [&](int rank) { return store_->get(key("signed-off", rank)).has_value(); });
    return missing.empty() || enough();
  });
  return missing;
}

void ProcessGroup::leave() {
  if (!job_->failed()) finish_in_good_order();
  stop_watching();
  if (rank() == 0) store_->discard();
  try {
    job_->rethrow();
  } catch (const std::exception& error) {
    if (absences_.empty()) throw;
    fail("{} This rank saw: {}", absences_, error.what());
  }
}

void ProcessGroup::finish_in_good_order() {
  // Rank 0 stays until the end, since the store may be its own, and it may end as soon as the last rank signs off.
  if (rank() != 0) stop_watching();
  try {
    if (!roster_.seat.empty()) store_->erase(roster_.seat);
    sign_off();
    if (rank() != 0) return;
    const std::vector<int> late = await_sign_offs(deadline_after(timeout_), [&] { return job_->failed(); });
    if (late.empty()) return;
    job_->record_error(
        fmt::format("rank 0 has returned, and timed out waiting for {} to. If ranks are only slow, raise the timeout.",
                    name_ranks(late)));
  } catch (const StoreUnreachable&) {
    return;  // This rank's work is done, and whoever has the store needs no more from it.
  }
}

void ProcessGroup::stop_watching() {
  watcher_.request_stop();
  if (watcher_.joinable()) watcher_.join();
}

void ProcessGroup::keep_watch(const std::stop_token& stop) {
  const std::stop_callback wake_on_stop(stop, [&] { job_->wake(rank()); });
  bool heard_alarm = false;
  for (uint64_t seen = job_->wakeups(rank()); !job_->failed(); seen = job_->wakeups(rank())) {
    const bool last_look = stop.stop_requested();
    heard_alarm = listen_for_alarm();
    if (last_look && !job_->failed()) return;
    job_->sleep(rank(), seen, deadline_after(kWatchPeriod));
  }
  hold_roll_call(heard_alarm);
}

bool ProcessGroup::listen_for_alarm() {
  std::optional<std::string> alarm;
  try {
    alarm = store_->get(key("alarm"));
    if (alarm) job_->record_error(*alarm);
  } catch (const StoreUnreachable& error) {
    // Silence may pass. If it doesn't, a collective's deadline will.
    if (error.refused) job_->record_error(fmt::format("rank {} can't go on.", rank()));
  } catch (const Error& error) {
    job_->record_error(error.what());
  }
  return alarm.has_value();
}

void ProcessGroup::hold_roll_call(bool heard_alarm) {
  std::string alarm = job_->message();
  if (!alarm.starts_with("rank")) alarm = fmt::format("rank {} failed: {}", rank(), alarm);
  bool reached_store = heard_alarm;
  try {
    const bool first = !heard_alarm && store_->claim(key("alarm"), alarm) == alarm;
    reached_store = true;
    sign_off();
    if (first) {
      const std::vector<int> absent = await_sign_offs(deadline_after(kTimeToAnswer), [] { return false; });
      store_->set(key("absent"), absent.empty() ? "" : name_ranks(absent) + " died, stopped or became unreachable.");
    }
    absences_ = store_->await(key("absent"), deadline_after(2 * kTimeToAnswer)).value_or("");
    if (rank() == 0) std::this_thread::sleep_for(kTimeToRead);
  } catch (const Error& error) {
    if (reached_store) return;
    absences_ = fmt::format("{} died, stopped or became unreachable: {}.",
                            assignment_.launcher_has_store ? "the first host's launcher" : "rank 0", error.what());
  }
}

}  // namespace weft::process
