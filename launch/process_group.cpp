#include "weft/launch/process_group.h"

#include <sched.h>

#include <array>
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
/// The rank where the job failed knows most about it, so the others give it this long to print the error.
constexpr Seconds kTimeToSpeak(1);

/// The address that routes to the master, unless the user chose an interface.
std::string own_address(const Assignment& assignment) {
  if (!assignment.interfaces.empty()) return Address::of_interface(assignment.interfaces).host();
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

ProcessGroup::ProcessGroup(const Assignment& assignment, Seconds timeout)
    : assignment_(assignment), timeout_(timeout), job_(std::make_shared<Job>(assignment.world_size)) {
  if (assignment.rendezvous_folder.empty()) {
    const Address address = assignment.store_address();
    if (assignment.rank == 0 && !assignment.launcher_has_store) server_.emplace(address, assignment.job);
    store_ = make_tcp_store(address, assignment.job);
  } else {
    store_ = make_file_store(assignment.rendezvous_folder, assignment.job);
  }
  Member self{host_name(), Address::loopback().host(), own_cores()};
  try {
    self.address = own_address(assignment);
  } catch (const Error&) {
    // Other hosts may have no such trouble, so this rank still tries to meet them, to tell them.
    job_->record_error(std::current_exception());
    timeout = std::min(timeout, kTimeToMeet);
  }
  try {
    roster_ = rendezvous(*store_, assignment, self, timeout);
  } catch (const Error&) {
    job_->rethrow();
    throw;
  }
  watcher_ = std::jthread([this](const std::stop_token& stop) { watch_for_failure(stop); });
}

ProcessGroup::~ProcessGroup() {
  stop_watching();
  if (rank() == 0) store_->discard();
}

void ProcessGroup::check_same_mesh(const std::string& description) {
  job_->check();
  if (rank() == 0) return publish("mesh", description);
  const std::string first = await("mesh", 0);
  if (first != description) job_->throw_error(describe_difference("the mesh", 0, first, rank(), description));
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
  const Deadline start = now(), deadline = deadline_after(timeout_);
  auto bytes = retry_until(deadline, [&] {
    job_->check();
    job_->patience().warn(rank(), now() - start, [&] { return std::array{publisher}; }, [] { return "starting up"; });
    return store_->get(key(name, publisher), deadline);
  });
  check(bytes.has_value(), "rank {} timed out waiting for the {} of rank {}.", rank(), name, publisher);
  return *std::move(bytes);
}

std::vector<int> ProcessGroup::await_ranks(std::string_view name, Deadline deadline,
                                           const std::function<bool()>& stop_early) {
  std::vector<int> missing(members().size());
  std::iota(missing.begin(), missing.end(), 0);
  const Deadline start = now();
  retry_until(deadline, [&] {
    std::erase_if(missing, [&](int rank) { return store_->get(key(name, rank)).has_value(); });
    job_->patience().warn(rank(), now() - start, [&] { return missing; }, [] { return "finishing"; });
    return missing.empty() || (stop_early && stop_early());
  });
  return missing;
}

void ProcessGroup::leave() {
  if (!job_->failed()) leave_after_success();
  stop_watching();
  try {
    job_->rethrow();
  } catch (const std::exception& error) {
    if (dead_ranks_message_.empty()) throw;
    fail("{} This rank saw: {}", dead_ranks_message_, error.what());
  }
}

void ProcessGroup::print_once(const std::string& message, const std::function<void(const std::string&)>& print) {
  if (!others_know_) return print(message);
  // `weft launch` and torchrun have an output on each host, and srun and mpirun one for the whole job.
  const int output = assignment_.launcher_has_store ? assignment_.rank - assignment_.local_rank.value_or(0) : 0;
  const std::string printed = key("printed", output), own = std::to_string(rank());
  bool must_speak = failed_first_;
  try {
    if (!failed_first_) store_->await(printed, deadline_after(kTimeToSpeak));
    const bool speaks = store_->claim(key("speaker", output), own) == own;
    must_speak = speaks || !store_->await(printed, deadline_after(2 * kTimeToAnswer));
    if (std::exchange(must_speak, false)) {
      const bool needs_place = failed_first_ && !assignment_.one_host;
      print(needs_place ? fmt::format("on {}: {}", self().host, message) : message);
      store_->set(printed, "yes");
    }
    store_->set(key("informed", rank()), "yes");
    if (rank() == 0) await_ranks("informed", deadline_after(kTimeToAnswer));
  } catch (const StoreUnreachable&) {
    // Whoever served the store stayed until the error had been printed, unless it has died too.
    if (must_speak) print(message);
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
    const std::vector<int> late = await_ranks("finished", deadline_after(timeout_), [&] { return job_->failed(); });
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
  others_know_ = from_another_rank;
  try {
    failed_first_ = !from_another_rank && store_->claim(key("failure"), failure) == failure;
    others_know_ = true;
    report_finished();
    if (failed_first_) {
      const std::vector<int> silent = await_ranks("finished", deadline_after(kTimeToAnswer));
      store_->set(key("dead"), silent.empty() ? "" : name_ranks(silent) + " died, stopped or became unreachable.");
    }
    dead_ranks_message_ = store_->await(key("dead"), deadline_after(2 * kTimeToAnswer)).value_or("");
    if (rank() == 0) std::this_thread::sleep_for(kTimeToRead);
  } catch (const Error& error) {
    if (others_know_) return;
    dead_ranks_message_ =
        fmt::format("{} died, stopped or became unreachable: {}.",
                    assignment_.launcher_has_store ? "the first host's launcher" : "rank 0", error.what());
  }
}

}  // namespace weft::detail::process
