#include "weft/cli/launcher/supervisor.h"

#include <sys/signalfd.h>
#include <sysexits.h>

#include <csignal>
#include <list>
#include <utility>

#include "weft/cli/launcher/child.h"
#include "weft/launch/environment.h"
#include "weft/launch/rendezvous.h"
#include "weft/launch/store/store_server.h"

namespace weft::detail::process {
namespace {

/// After a failure, the other ranks have this long to notice it and print their own errors. They then get SIGTERM, and
/// have this long to obey it before SIGKILL.
constexpr Seconds kTimeToNotice(3), kTimeToTerminate(2);
constexpr Seconds kNodePollPeriod(0.2);

/// While it lives, signals are read from a descriptor instead of being delivered. Those that the process was told to
/// ignore stay ignored.
class Signals {
 public:
  Signals() {
    std::signal(SIGCHLD, SIG_DFL);
    sigset_t caught{};
    for (const int number : {SIGCHLD, SIGHUP, SIGINT, SIGPIPE, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2}) {
      struct sigaction action{};
      sigaction(number, nullptr, &action);
      if (action.sa_handler != SIG_IGN) sigaddset(&caught, number);
    }
    pthread_sigmask(SIG_BLOCK, &caught, &outer_);
    queue_ = Descriptor(signalfd(-1, &caught, SFD_NONBLOCK | SFD_CLOEXEC));
  }
  ~Signals() { pthread_sigmask(SIG_SETMASK, &outer_, nullptr); }

  pollfd watched() const { return {queue_.get(), POLLIN}; }
  /// 0 if there is none.
  int next() const {
    signalfd_siginfo info{};
    return read(queue_.get(), &info, sizeof info) > 0 ? static_cast<int>(info.ssi_signo) : 0;
  }

 private:
  sigset_t outer_{};
  Descriptor queue_;
};

struct Failure {
  std::string cause;
  int status = 1;
};

/// Node 0's launcher serves the job's store. Launchers use it too, to tell each other how each attempt went.
class Supervisor {
 public:
  explicit Supervisor(const SupervisorOptions& options)
      : options_(options),
        job_id_(options.job_id.empty() && single_node() ? unique_name() : options.job_id),
        address_(master_address(single_node() ? options.master_address : reachable_host(options.master_address),
                                options.master_port != 0 || single_node() ? options.master_port : kDefaultMasterPort,
                                single_node())) {
    const std::string job = job_name(job_id_, options.nodes * options.processes);
    if (options.node_rank == 0) address_ = server_.emplace(address_, job).address();
    store_ = make_tcp_store(address_, job);
  }

  int run() {
    for (;; ++attempt_) {
      failure_.reset();
      run_ranks();
      if (!failure_ && !interrupted_) await_nodes();
      if (!failure_ || interrupted_ || attempt_ == options_.max_restarts) break;
      fmt::print(stderr, "weft launch: {}\nweft launch: restart {} of {}.\n", failure_->cause, attempt_ + 1,
                 options_.max_restarts);
    }
    if (!failure_) return 0;
    fmt::print(stderr, "weft launch: {} {}\n", interrupted_ ? "after the signal," : "the job failed because",
               failure_->cause);
    return failure_->status;
  }

 private:
  bool single_node() const { return options_.nodes == 1; }
  std::string key(std::string_view name) const { return fmt::format("launcher/{}/{}", attempt_, name); }

  void run_ranks() {
    children_.clear();
    terminate_at_ = kill_at_ = Deadline::max();
    for (int local = 0; local < options_.processes; ++local) {
      const int rank = options_.node_rank * options_.processes + local;
      children_.emplace_back(rank, options_.command, variables_of(rank, local));
    }
    while (std::ranges::any_of(children_, &Child::running)) {
      wait_for_events();
      for (Child& child : children_) child.update(/*grace=*/interrupted_ && now() < kill_at_);
      note_failed_rank();
      poll_other_nodes();
      for (const Child& child : children_) {
        if (now() >= terminate_at_) child.signal(SIGTERM);
        if (now() >= kill_at_ || ((failure_ || interrupted_) && child.stopped())) child.signal(SIGKILL);
      }
      if (now() >= terminate_at_) terminate_at_ = Deadline::max();
    }
  }

  std::map<std::string, std::string> variables_of(int rank, int local_rank) const {
    using std::to_string;
    return {{"RANK", to_string(rank)},
            {"WORLD_SIZE", to_string(options_.nodes * options_.processes)},
            {"LOCAL_RANK", to_string(local_rank)},
            {"LOCAL_WORLD_SIZE", to_string(options_.processes)},
            {"GROUP_RANK", to_string(options_.node_rank)},
            {"GROUP_WORLD_SIZE", to_string(options_.nodes)},
            {"MASTER_ADDR", address_.host()},
            {"MASTER_PORT", to_string(address_.port())},
            {"TORCHELASTIC_RUN_ID", job_id_},
            {"TORCHELASTIC_RESTART_COUNT", to_string(attempt_)},
            {"TORCHELASTIC_MAX_RESTARTS", to_string(options_.max_restarts)},
            {"TORCHELASTIC_USE_AGENT_STORE", "True"}};
  }

  void wait_for_events() {
    std::vector<pollfd> watched{signals_.watched()};
    for (const Child& child : children_) child.watch(watched);
    poll(watched.data(), watched.size(), milliseconds_until(deadline_after(kNodePollPeriod)));
    while (const int number = signals_.next()) {
      // Ctrl-C also ends the `tee` that reads the output, and a closing terminal hangs up twice. Neither is a second
      // request to stop.
      if (number == SIGCHLD || (interrupted_ && (number == SIGPIPE || number == SIGHUP))) continue;
      for (const Child& child : children_) child.signal(number == SIGPIPE ? SIGTERM : number);
      if (number == SIGUSR1 || number == SIGUSR2) {
        warned_ = true;
        continue;
      }
      kill_at_ = interrupted_ ? now() : std::min(kill_at_, deadline_after(Seconds(options_.timeout_seconds)));
      interrupted_ = true;
    }
  }

  void note_failed_rank() {
    // A rank that was killed is more likely the cause than one that exited in the same instant.
    const Child* first = nullptr;
    for (const Child& child : children_) {
      if (child.failed() && (first == nullptr || (first->exit_status() && !child.exit_status()))) first = &child;
    }
    if (first == nullptr || failure_) return;
    const int status = first->exit_status().value_or(1);
    // Some programs save at SIGUSR1 and go on. One that stops for it has been interrupted, and isn't started again.
    if (warned_ && status == EX_TEMPFAIL && !std::exchange(interrupted_, true)) {
      kill_at_ = deadline_after(Seconds(options_.timeout_seconds));
    }
    fail_attempt({first->exit_message(), status <= 125 ? status : 1});
    ask_store([&] { failure_->cause = store_->claim(key("failure"), failure_->cause); });
  }

  void fail_attempt(Failure failure) {
    if (failure_) return;
    failure_ = std::move(failure);
    if (interrupted_) return;
    terminate_at_ = deadline_after(kTimeToNotice);
    kill_at_ = deadline_after(kTimeToNotice + kTimeToTerminate);
  }

  void poll_other_nodes() {
    if (failure_ || now() < next_poll_) return;
    ask_store([&] {
      if (const auto cause = store_->get(key("failure"))) fail_attempt({*cause});
    });
    next_poll_ = deadline_after(kNodePollPeriod);
  }

  /// Returns whether `request` got through. It is no failure if node 0 is slow or not up yet, but it is one if its
  /// store has answered before and is now gone.
  template <class Request>
  bool ask_store(const Request& request) {
    if (single_node()) return false;
    try {
      request();
      return seen_store_ = true;
    } catch (const StoreUnreachable& error) {
      if (seen_store_ && error.refused) fail_attempt({fmt::format("node 0's launcher has ended: {}.", error.what())});
      return false;
    }
  }

  /// Called when this node's ranks have succeeded. Waits for the other nodes, since a failure there fails the job.
  void await_nodes() {
    if (single_node()) return;
    const Deadline deadline = deadline_after(Seconds(options_.timeout_seconds));
    int waiting_for = 0;
    const auto all_reached = [&](std::string_view stage) {
      store_->set(key(fmt::format("{}/{}", stage, options_.node_rank)), "yes");
      for (waiting_for = 0; waiting_for < options_.nodes; ++waiting_for) {
        if (!store_->get(key(fmt::format("{}/{}", stage, waiting_for)))) return false;
      }
      return true;
    };
    for (bool done = false; ask_store([&] { done = all_reached("succeeded"); }), !done; wait_for_events()) {
      poll_other_nodes();
      if (interrupted_ || now() >= deadline)
        fail_attempt({fmt::format("node {} did not finish in time.", waiting_for)});
      if (failure_) return;
    }
    // Node 0 serves the store, so it stays until every node has seen that all succeeded.
    ask_store(
        [&] { retry_until(server_ ? deadline_after(kTimeToNotice) : now(), [&] { return all_reached("left"); }); });
    failure_.reset();
  }

  const SupervisorOptions& options_;
  const Signals signals_;
  const std::string job_id_;
  Address address_;
  std::optional<StoreServer> server_;
  std::unique_ptr<Store> store_;
  bool seen_store_ = false;
  bool interrupted_ = false;
  bool warned_ = false;  ///< Whether SIGUSR1 or SIGUSR2 has been passed on.

  int attempt_ = 0;
  std::list<Child> children_;
  std::optional<Failure> failure_;
  Deadline next_poll_, terminate_at_, kill_at_;
};

}  // namespace

int supervise(const SupervisorOptions& options) {
  check(options.node_rank < options.nodes, "--node-rank is {}, but with --nnodes {} it must be from 0 to {}.",
        options.node_rank, options.nodes, options.nodes - 1);
  check(options.nodes == 1 || !options.master_address.empty(),
        "--nnodes {} needs --master-addr, the address of the host with --node-rank 0.", options.nodes);
  return Supervisor(options).run();
}

}  // namespace weft::detail::process
