#include "weft/mesh/threads/thread_world.h"

#include <algorithm>
#include <deque>
#include <map>
#include <numeric>
#include <thread>

#include "weft/mesh/threads/pending_collective.h"
#include "weft/runtime/device.h"
#include "weft/runtime/error.h"
#include "weft/runtime/scope_exit.h"

namespace weft::detail {

/// What the members of one communicator share.
struct ThreadGroup {
  /// What all the groups of a job share. Its mutex guards the groups and their pending collectives, and is never held
  /// while data moves.
  struct Shared {
    std::shared_ptr<Job> job;
    bool spin = false;
    std::mutex mutex;
    int workers = 0;  ///< Ranks that are moving data.
    std::condition_variable no_workers;
    int abandoned_by = -1;  ///< Once a rank has abandoned a collective, no more data moves.
  };

  struct Split {
    std::map<int, std::vector<std::pair<int, int>>> keys_and_ranks;  ///< By color.
    std::map<int, std::shared_ptr<ThreadGroup>> groups;
  };

  ThreadGroup(std::shared_ptr<Shared> state, std::vector<int> ranks)
      : shared(std::move(state)), members(std::move(ranks)), unmatched(members.size()) {}

  std::shared_ptr<Shared> shared;
  std::vector<int> members;  ///< Their ranks in the job.
  /// For each member, oldest first, the collectives that it has started and some other participant has not.
  std::vector<std::vector<PendingCollective*>> unmatched;
  std::map<int, Split> splits;
};

namespace {

class ThreadCommunicator final : public Communicator {
 public:
  ThreadCommunicator(std::shared_ptr<ThreadGroup> group, int rank, Device& device, CopyEngineFactory make_engine)
      : group_(std::move(group)), rank_(rank), device_(device), make_engine_(std::move(make_engine)), scratch_(size()) {
    free_slot();
  }

  ~ThreadCommunicator() override { abandon(); }

  bool runs_beside_compute() const override { return device_.kind() != DeviceKind::cpu; }
  /// Fake devices run the same program as real ones do over NCCL.
  bool suits_async_tp() const override { return false; }
  int rank() const override { return rank_; }
  int size() const override { return static_cast<int>(group_->members.size()); }

  Ticket start(const Collective& collective) override {
    return fail_job_on_error([&] {
      check_well_formed(collective, rank_, size());
      const Ticket ticket = free_slot();
      PendingCollective& pending = slots_[ticket];
      pending.collective = &collective;
      pending.channel = collective.kind == Collective::Kind::send ? PendingCollective::Channel{rank_, collective.peer}
                        : collective.kind == Collective::Kind::receive
                            ? PendingCollective::Channel{collective.peer, rank_}
                            : PendingCollective::Channel{};
      pending.fingerprint = fingerprint(collective);
      pending.leader = nullptr;
      pending.done = false;
      if (rank_ == first_participant(pending.channel)) pending.plan(rank_);
      pending.engine->mark_ready();

      const std::lock_guard lock(shared_.mutex);
      check_alive();
      group_->unmatched[rank_].push_back(&pending);
      if (shared_.abandoned_by < 0) match(pending.channel);
      return ticket;
    });
  }

  void wait(Ticket ticket, Deadline deadline) override {
    fail_job_on_error([&] {
      check(ticket < slots_.size() && slots_[ticket].collective, "wait: no collective with this ticket is in flight.");
      PendingCollective& pending = slots_[ticket];
      const Deadline since = Deadline::clock::now();
      for (uint64_t seen = job_.wakeups(self()); !work_on(pending, since, deadline); seen = job_.wakeups(self())) {
        // The deadline only limits how long peers take to start. If data is moving, it will soon be done.
        const Deadline next_look = deadline_after(std::chrono::seconds(1));
        idle(seen, Deadline::clock::now() < deadline ? std::min(deadline, next_look) : next_look);
      }
      pending.engine->wait_until_done();
      pending.collective = nullptr;
    });
  }

  std::unique_ptr<Communicator> split(int color, int key, Deadline deadline) override {
    std::unique_lock lock(shared_.mutex);
    ThreadGroup::Split& split = group_->splits[splits_++];
    auto& same_color = split.keys_and_ranks[color];
    same_color.emplace_back(key, rank_);
    lock.unlock();
    const Collective barrier{.kind = Collective::Kind::all_gather, .label = "a new communicator"};
    wait(start(barrier), deadline);
    if (same_color.size() == 1) return make_solo_communicator(device_);

    lock.lock();
    std::shared_ptr<ThreadGroup>& group = split.groups[color];
    if (!group) {
      std::ranges::sort(same_color);
      std::vector<int> members;
      for (const auto& entry : same_color) members.push_back(group_->members[entry.second]);
      group = std::make_shared<ThreadGroup>(group_->shared, std::move(members));
    }
    lock.unlock();
    const auto rank = static_cast<int>(std::ranges::find(group->members, self()) - group->members.begin());
    return std::make_unique<ThreadCommunicator>(group, rank, device_, make_engine_);
  }

  void abandon() noexcept override {
    if (std::ranges::any_of(slots_, [](const PendingCollective& pending) { return pending.collective != nullptr; }))
      stop_all_groups();
  }

  void close(Deadline /*deadline*/) override {
    abandon();
    const std::lock_guard lock(shared_.mutex);
    check_alive();
  }

 private:
  int self() const { return group_->members[rank_]; }
  static int first_participant(PendingCollective::Channel channel) {
    return std::max(0, std::min(channel.from, channel.to));
  }

  template <class Body>
  auto fail_job_on_error(const Body& body) -> decltype(body()) {
    try {
      return body();
    } catch (...) {
      job_.record_error(std::current_exception());
      stop_all_groups();
      throw;
    }
  }

  /// Stops all data from moving, in every group: this rank's buffers in any of them may be about to go.
  void stop_all_groups() noexcept {
    std::unique_lock lock(shared_.mutex);
    if (shared_.abandoned_by < 0) shared_.abandoned_by = self();
    shared_.no_workers.wait(lock, [&] { return shared_.workers == 0; });
    lock.unlock();
    slots_.front().engine->drain();
    for (PendingCollective& pending : slots_) pending.collective = nullptr;
  }

  /// Only the rank that abandoned a collective fails here. Its peers keep waiting, so that they report the error that
  /// made it do so.
  void check_alive() const {
    job_.check();
    check(shared_.abandoned_by != self(), "rank {} started a collective and never waited for it.", self());
  }

  /// Returns the lowest free slot, so that every step uses the same slots and finds their vectors large enough.
  size_t free_slot() {
    const size_t index = std::ranges::find(slots_, nullptr, &PendingCollective::collective) - slots_.begin();
    if (index == slots_.size()) {
      slots_.emplace_back(
          PendingCollective{.engine = make_engine_(), .participants = std::vector<PendingCollective*>(size())});
      const std::lock_guard lock(shared_.mutex);
      group_->unmatched[rank_].reserve(slots_.size());
    }
    return index;
  }

  PendingCollective* oldest_unmatched(int rank, PendingCollective::Channel channel) const {
    const auto pending = std::ranges::find(group_->unmatched[rank], channel, &PendingCollective::channel);
    return pending == group_->unmatched[rank].end() ? nullptr : *pending;
  }

  /// If every participant has started a collective in `channel`, checks that they agree and lets the work begin.
  void match(PendingCollective::Channel channel) {
    for (int rank = 0; rank < size(); ++rank) {
      if (channel.includes(rank) && !oldest_unmatched(rank, channel)) return;
    }
    PendingCollective& leader = *oldest_unmatched(first_participant(channel), channel);
    for (int rank = 0; rank < size(); ++rank) {
      const PendingCollective* participant = leader.participants[rank] = oldest_unmatched(rank, channel);
      if (!participant || participant->fingerprint == leader.fingerprint) continue;
      try {
        check_agreement(group_->members[first_participant(channel)], CollectiveSummary(*leader.collective),
                        group_->members[rank], CollectiveSummary(*participant->collective));
      } catch (const Error& error) {
        job_.throw_error(error.what());  // Under the lock, so that the other ranks see it before they go on.
      }
    }
    update_participants(leader, [&](int rank, PendingCollective& participant) {
      std::erase(group_->unmatched[rank], &participant);
      participant.leader = &leader;
      participant.done = leader.elements() == 0;
    });
  }

  template <class Update>
  void update_participants(const PendingCollective& leader, const Update& update) {
    for (int rank = 0; rank < size(); ++rank) {
      if (!leader.participants[rank]) continue;
      update(rank, *leader.participants[rank]);
      if (rank != rank_) job_.wake(group_->members[rank]);
    }
  }

  /// Does as much of the collective as can be done now, and returns whether it is finished.
  bool work_on(PendingCollective& pending, Deadline since, Deadline deadline) {
    std::unique_lock lock(shared_.mutex);
    while (true) {
      check_alive();
      if (pending.done) return true;
      if (shared_.abandoned_by >= 0 || !pending.leader) break;
      PendingCollective& leader = *pending.leader;
      const Range piece{leader.claimed,
                        leader.claimed + std::min(pending.engine->piece_size(), leader.elements() - leader.claimed)};
      if (piece.size() == 0) return false;
      leader.claimed = piece.end;
      ++leader.workers;
      {
        ++shared_.workers;
        lock.unlock();
        const ScopeExit back([&] {
          lock.lock();
          if (--shared_.workers == 0) shared_.no_workers.notify_all();
        });
        leader.move_piece(piece, *pending.engine, scratch_);
      }
      if (--leader.workers == 0 && leader.claimed == leader.elements()) {
        update_participants(leader, [](int /*rank*/, PendingCollective& participant) { participant.done = true; });
      }
    }
    check_peers_can_still_join(pending, since, deadline);
    return false;
  }

  void check_peers_can_still_join(const PendingCollective& pending, Deadline since, Deadline deadline) const {
    const auto place_in_line = [&](int rank, const PendingCollective* end) {
      const auto& unmatched = group_->unmatched[rank];
      return std::count_if(unmatched.begin(), std::ranges::find(unmatched, end),
                           [&](const PendingCollective* other) { return other->channel == pending.channel; });
    };
    const bool late = Deadline::clock::now() >= deadline;
    if (shared_.abandoned_by >= 0) {
      if (late) fail("rank {} abandoned a collective that others wait for.", shared_.abandoned_by);
      return;
    }
    const auto is_missing = [&](int rank) {
      return pending.channel.includes(rank) && place_in_line(rank, nullptr) <= place_in_line(rank_, &pending);
    };
    const auto missing = [&] {
      std::vector<int> members;
      for (int rank = 0; rank < size(); ++rank) {
        if (is_missing(rank)) members.push_back(group_->members[rank]);
      }
      return members;
    };
    const auto activity = [&] { return describe(*pending.collective); };
    for (int rank = 0; rank < size(); ++rank) {
      const int member = group_->members[rank];
      if (job_.has_returned(member) && is_missing(rank)) fail("{}", describe_early_return(member, self(), activity()));
    }
    if (late) fail("{}", describe_timeout(self(), missing(), activity()));
    job_.patience().warn(self(), Deadline::clock::now() - since, missing, activity);
  }

  void idle(uint64_t wakeups_seen, Deadline deadline) {
    const Deadline end_of_spin = Deadline::clock::now() + std::chrono::microseconds(shared_.spin ? 500 : 0);
    while (Deadline::clock::now() < end_of_spin) {
      if (job_.wakeups(self()) != wakeups_seen) return;
      std::this_thread::yield();  // On a busy host the peer may be queued for this very core.
    }
    job_.sleep(self(), wakeups_seen, deadline);
  }

  std::shared_ptr<ThreadGroup> group_;
  ThreadGroup::Shared& shared_ = *group_->shared;
  Job& job_ = *shared_.job;
  int rank_;
  Device& device_;
  CopyEngineFactory make_engine_;
  std::deque<PendingCollective> slots_;  ///< A ticket is an index.
  std::vector<const void*> scratch_;
  int splits_ = 0;
};

}  // namespace

ThreadWorld::ThreadWorld(std::shared_ptr<Job> job, bool spin) {
  std::vector<int> ranks(job->size());
  std::iota(ranks.begin(), ranks.end(), 0);
  group_ = std::make_shared<ThreadGroup>(std::make_shared<ThreadGroup::Shared>(), std::move(ranks));
  group_->shared->job = std::move(job);
  group_->shared->spin = spin;
}

std::unique_ptr<Communicator> ThreadWorld::join(int rank, Device& device, CopyEngineFactory make_engine) const {
  return std::make_unique<ThreadCommunicator>(group_, rank, device, std::move(make_engine));
}

}  // namespace weft::detail
