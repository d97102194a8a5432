#include "weft/mesh/threads/thread_world.h"

#include <algorithm>
#include <deque>
#include <map>
#include <numeric>
#include <thread>

#include "weft/mesh/threads/post.h"
#include "weft/runtime/device.h"
#include "weft/runtime/error.h"
#include "weft/runtime/scope_exit.h"

namespace weft {

/// What the members of one communicator share.
struct ThreadGroup {
  /// What all the groups of a job share. Its mutex guards them and their posts, and is never held while data moves.
  struct Hub {
    std::shared_ptr<Job> job;
    bool spin = false;
    std::mutex mutex;
    int workers = 0;  ///< Ranks that are moving data.
    std::condition_variable no_workers;
    int abandoned_by = -1;  ///< Once a rank has abandoned a collective, no post is looked at again.
  };

  struct Split {
    std::map<int, std::vector<std::pair<int, int>>> keys_and_ranks;  ///< By color.
    std::map<int, std::shared_ptr<ThreadGroup>> groups;
  };

  ThreadGroup(std::shared_ptr<Hub> shared, std::vector<int> ranks)
      : hub(std::move(shared)), members(std::move(ranks)), unmet(members.size()) {}

  std::shared_ptr<Hub> hub;
  std::vector<int> members;               ///< Their ranks in the job.
  std::vector<std::vector<Post*>> unmet;  ///< For each member, oldest first, its posts that still lack a party.
  std::map<int, Split> splits;
};

namespace {

class ThreadCommunicator final : public Communicator {
 public:
  ThreadCommunicator(std::shared_ptr<ThreadGroup> group, int rank, Device& device, CourierFactory couriers)
      : group_(std::move(group)), rank_(rank), device_(device), couriers_(std::move(couriers)), scratch_(size()) {
    free_post();
  }

  ~ThreadCommunicator() override { abandon(); }

  bool runs_beside_compute() const override { return device_.kind() != DeviceKind::cpu; }
  /// Fake devices run the same program as real ones do over NCCL.
  bool suits_async_tp() const override { return false; }
  int rank() const override { return rank_; }
  int size() const override { return static_cast<int>(group_->members.size()); }

  Ticket start(const Collective& collective) override {
    return ending_the_job_on_error([&] {
      check_well_formed(collective, rank_, size());
      const Ticket ticket = free_post();
      Post& post = posts_[ticket];
      post.collective = &collective;
      post.channel = collective.kind == Collective::Kind::send      ? Post::Channel{rank_, collective.peer}
                     : collective.kind == Collective::Kind::receive ? Post::Channel{collective.peer, rank_}
                                                                    : Post::Channel{};
      post.leader = nullptr;
      post.done = false;
      if (rank_ == first_party(post.channel)) post.plan(rank_);
      post.courier->offer();

      const std::lock_guard lock(hub_.mutex);
      check_alive();
      group_->unmet[rank_].push_back(&post);
      if (hub_.abandoned_by < 0) meet(post.channel);
      return ticket;
    });
  }

  void wait(Ticket ticket, Deadline deadline) override {
    ending_the_job_on_error([&] {
      check(ticket < posts_.size() && posts_[ticket].collective, "wait: no collective with this ticket is in flight.");
      Post& post = posts_[ticket];
      for (uint64_t seen = job_.wakeups(self()); !work_on(post, deadline); seen = job_.wakeups(self())) {
        // The deadline is for peers to start. One that is moving data will soon be done.
        idle(seen, Deadline::clock::now() < deadline ? deadline : deadline_after(std::chrono::seconds(1)));
      }
      post.courier->accept();
      post.collective = nullptr;
    });
  }

  std::unique_ptr<Communicator> split(int color, int key, Deadline deadline) override {
    std::unique_lock lock(hub_.mutex);
    ThreadGroup::Split& split = group_->splits[splits_++];
    auto& fellows = split.keys_and_ranks[color];
    fellows.emplace_back(key, rank_);
    lock.unlock();
    const Collective barrier{.kind = Collective::Kind::all_gather, .label = "a new communicator"};
    wait(start(barrier), deadline);
    if (fellows.size() == 1) return make_solo_communicator(device_);

    lock.lock();
    std::shared_ptr<ThreadGroup>& group = split.groups[color];
    if (!group) {
      std::ranges::sort(fellows);
      std::vector<int> members;
      for (const auto& fellow : fellows) members.push_back(group_->members[fellow.second]);
      group = std::make_shared<ThreadGroup>(group_->hub, std::move(members));
    }
    lock.unlock();
    const auto rank = static_cast<int>(std::ranges::find(group->members, self()) - group->members.begin());
    return std::make_unique<ThreadCommunicator>(group, rank, device_, couriers_);
  }

  void abandon() noexcept override {
    if (std::ranges::any_of(posts_, [](const Post& post) { return post.collective != nullptr; })) halt();
  }

  void close(Deadline /*deadline*/) override {
    abandon();
    const std::lock_guard lock(hub_.mutex);
    check_alive();
  }

 private:
  int self() const { return group_->members[rank_]; }
  static int first_party(Post::Channel channel) { return std::max(0, std::min(channel.from, channel.to)); }

  template <class Body>
  auto ending_the_job_on_error(const Body& body) -> decltype(body()) {
    try {
      return body();
    } catch (...) {
      job_.fail(std::current_exception());
      halt();
      throw;
    }
  }

  /// Stops all data from moving, in every group: this rank's buffers in any of them may be about to go.
  void halt() noexcept {
    std::unique_lock lock(hub_.mutex);
    if (hub_.abandoned_by < 0) hub_.abandoned_by = self();
    hub_.no_workers.wait(lock, [&] { return hub_.workers == 0; });
    lock.unlock();
    posts_.front().courier->drain();
    for (Post& post : posts_) post.collective = nullptr;
  }

  /// The peers of a rank that abandons a collective wait on, for the error that made it do so.
  void check_alive() const {
    job_.check();
    check(hub_.abandoned_by != self(), "rank {} started a collective and never waited for it.", self());
  }

  /// The lowest, so that a step uses the same posts each time and finds their vectors large enough.
  size_t free_post() {
    const size_t index = std::ranges::find(posts_, nullptr, &Post::collective) - posts_.begin();
    if (index == posts_.size()) {
      posts_.emplace_back(Post{.courier = couriers_(), .parties = std::vector<Post*>(size())});
      const std::lock_guard lock(hub_.mutex);
      group_->unmet[rank_].reserve(posts_.size());
    }
    return index;
  }

  Post* oldest_unmet(int rank, Post::Channel channel) const {
    const auto post = std::ranges::find(group_->unmet[rank], channel, &Post::channel);
    return post == group_->unmet[rank].end() ? nullptr : *post;
  }

  /// If every party has a post in `channel`, checks that they agree and opens the work to them.
  void meet(Post::Channel channel) {
    for (int rank = 0; rank < size(); ++rank) {
      if (channel.includes(rank) && !oldest_unmet(rank, channel)) return;
    }
    Post& leader = *oldest_unmet(first_party(channel), channel);
    for (int rank = 0; rank < size(); ++rank) {
      const Post* party = leader.parties[rank] = oldest_unmet(rank, channel);
      if (party && !agree(*leader.collective, *party->collective)) {
        job_.fail(describe_mismatch(group_->members[first_party(channel)], describe(*leader.collective),
                                    group_->members[rank], describe(*party->collective)));
      }
    }
    tell_parties(leader, [&](int rank, Post& party) {
      std::erase(group_->unmet[rank], &party);
      party.leader = &leader;
      party.done = leader.elements() == 0;
    });
  }

  template <class News>
  void tell_parties(const Post& leader, const News& news) {
    for (int rank = 0; rank < size(); ++rank) {
      if (!leader.parties[rank]) continue;
      news(rank, *leader.parties[rank]);
      if (rank != rank_) job_.wake(group_->members[rank]);
    }
  }

  /// Does as much of the post's collective as can be done now, and returns whether it is finished.
  bool work_on(Post& post, Deadline deadline) {
    std::unique_lock lock(hub_.mutex);
    while (true) {
      check_alive();
      if (post.done) return true;
      if (hub_.abandoned_by >= 0 || !post.leader) break;
      Post& leader = *post.leader;
      const Range piece{leader.claimed,
                        leader.claimed + std::min(post.courier->piece_size(), leader.elements() - leader.claimed)};
      if (piece.size() == 0) return false;
      leader.claimed = piece.end;
      ++leader.workers;
      {
        ++hub_.workers;
        lock.unlock();
        const ScopeExit back([&] {
          lock.lock();
          if (--hub_.workers == 0) hub_.no_workers.notify_all();
        });
        leader.carry(piece, *post.courier, scratch_);
      }
      if (--leader.workers == 0 && leader.claimed == leader.elements()) {
        tell_parties(leader, [](int /*rank*/, Post& party) { party.done = true; });
      }
    }
    check_worth_waiting(post, deadline);
    return false;
  }

  void check_worth_waiting(const Post& post, Deadline deadline) const {
    const auto place_in_line = [&](int rank, const Post* end) {
      const auto& unmet = group_->unmet[rank];
      return std::count_if(unmet.begin(), std::ranges::find(unmet, end),
                           [&](const Post* other) { return other->channel == post.channel; });
    };
    const bool late = Deadline::clock::now() >= deadline;
    if (hub_.abandoned_by >= 0) {
      if (late) fail("rank {} abandoned a collective that others wait for.", hub_.abandoned_by);
      return;
    }
    std::vector<int> missing;
    for (int rank = 0; rank < size(); ++rank) {
      const int member = group_->members[rank];
      if (!post.channel.includes(rank) || place_in_line(rank, nullptr) > place_in_line(rank_, &post)) continue;
      if (job_.has_returned(member)) fail("{}", describe_desertion(member, self(), describe(*post.collective)));
      if (late) missing.push_back(member);
    }
    if (late) fail("{}", describe_timeout(self(), missing, describe(*post.collective)));
  }

  void idle(uint64_t wakeups_seen, Deadline deadline) {
    const Deadline end_of_spin = Deadline::clock::now() + std::chrono::microseconds(hub_.spin ? 500 : 0);
    while (Deadline::clock::now() < end_of_spin) {
      if (job_.wakeups(self()) != wakeups_seen) return;
      std::this_thread::yield();  // On a busy host the peer may be queued for this very core.
    }
    job_.sleep(self(), wakeups_seen, deadline);
  }

  std::shared_ptr<ThreadGroup> group_;
  ThreadGroup::Hub& hub_ = *group_->hub;
  Job& job_ = *hub_.job;
  int rank_;
  Device& device_;
  CourierFactory couriers_;
  std::deque<Post> posts_;  ///< A ticket is an index.
  std::vector<const void*> scratch_;
  int splits_ = 0;
};

}  // namespace

ThreadWorld::ThreadWorld(std::shared_ptr<Job> job, bool spin) {
  std::vector<int> ranks(job->size());
  std::iota(ranks.begin(), ranks.end(), 0);
  group_ = std::make_shared<ThreadGroup>(std::make_shared<ThreadGroup::Hub>(), std::move(ranks));
  group_->hub->job = std::move(job);
  group_->hub->spin = spin;
}

std::unique_ptr<Communicator> ThreadWorld::join(int rank, Device& device, CourierFactory couriers) const {
  return std::make_unique<ThreadCommunicator>(group_, rank, device, std::move(couriers));
}

}  // namespace weft
