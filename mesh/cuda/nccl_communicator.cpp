#include <algorithm>
#include <deque>
#include <numeric>
#include <set>
#include <utility>

#include "weft/mesh/cuda/backends.h"
#include "weft/mesh/cuda/nccl_calls.h"
#include "weft/mesh/cuda/nccl_session.h"
#include "weft/mesh/routes.h"
#include "weft/runtime/error.h"

namespace weft {
namespace {

using Kind = Collective::Kind;

/// What a rank tells its peers about the collective that it is starting.
struct Signature {
  explicit Signature(const Collective& collective) {
    const bool paired = is_point_to_point(collective.kind);
    const std::string description = describe(collective);
    hash = std::hash<std::string>{}(paired ? describe({Kind::send, collective.transfers}) : description);
    description.copy(text, sizeof text - 1);
  }

  size_t hash = 0;
  char text[1008] = {};
  int color = 0, key = 0;  ///< Of a split.
};

/// NCCL hangs or corrupts memory when ranks disagree, so outside a graph they first compare signatures, which the host
/// waits for. A graph holds only the collectives themselves: it repeats a run that was checked.
class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(std::shared_ptr<NcclSession> session, ncclComm_t handle, std::vector<int> members)
      : session_(std::move(session)),
        handle_(handle),
        members_(std::move(members)),
        rank_(static_cast<int>(std::ranges::find(members_, session_->rank()) - members_.begin())) {}

  ~NcclCommunicator() override { abandon(); }

  int rank() const override { return rank_; }
  int size() const override { return static_cast<int>(members_.size()); }

  /// NCCL's sends and receives are kernels, which take multiprocessors from the GEMM that they would hide behind.
  bool suits_async_tp() const override { return false; }

  Ticket start(const Collective& collective) override {
    const Ticket ticket = std::ranges::find(flights_, nullptr, &Flight::collective) - flights_.begin();
    session_->guarded([&] {
      check_well_formed(collective, rank_, size());
      const bool paired = is_point_to_point(collective.kind);
      if (!paired || unissued_.empty()) session_->issue_postponed();
      if (!paired && !device_.graphs().capturing()) compare_with_all(collective, Signature(collective));

      if (ticket == flights_.size()) flights_.emplace_back();
      flights_[ticket].collective = &collective;
      unissued_.push_back(&flights_[ticket]);
      fence_.order(device_.stream(), stream_);
      // A send holds the stream until its receive runs, so two ranks that send to each other need both in one group.
      paired ? session_->postpone([this] { issue_paired(); }) : issue();
    });
    return ticket;
  }

  /// Only the compute stream waits here. Where the host waits, the session's timeout holds.
  void wait(Ticket ticket, Deadline /*deadline*/) override {
    session_->guarded([&] {
      check(ticket < flights_.size() && flights_[ticket].collective,
            "wait: no collective with this ticket is in flight.");
      session_->issue_postponed();
      flights_[ticket].done.block(device_.stream());
      flights_[ticket].collective = nullptr;
    });
  }

  std::unique_ptr<Communicator> split(int color, int key, Deadline /*deadline*/) override {
    std::unique_ptr<Communicator> result;
    session_->guarded([&] {
      session_->issue_postponed();
      const Collective meeting{.kind = Kind::all_gather, .label = "a new communicator"};
      Signature mine(meeting);
      mine.color = color;
      mine.key = key;
      const std::vector<Signature> all = compare_with_all(meeting, mine);  // This leaves nothing outstanding.

      std::vector<int> fellows;
      for (int rank = 0; rank < size(); ++rank) {
        if (all[rank].color == color) fellows.push_back(rank);
      }
      const int nccl_color = fellows.size() == 1 ? NCCL_SPLIT_NOCOLOR : fellows.front();
      std::ranges::sort(fellows, {}, [&](int rank) { return std::pair(all[rank].key, rank); });
      for (int& fellow : fellows) fellow = members_[fellow];
      session_->awaiting({peers(), describe(meeting), false}, [&] {
        ncclComm_t child = session_->split(handle_, nccl_color, key);
        result = child ? std::make_unique<NcclCommunicator>(session_, child, fellows) : make_solo_communicator(device_);
      });
    });
    return result;
  }

  void abandon() noexcept override {
    if (busy()) session_->abort();
  }

  void close(Deadline /*deadline*/) override {
    session_->guarded([&] {
      check(!busy(), "rank {} started a collective and never waited for it.", session_->rank());
      session_->close();
    });
  }

 private:
  struct Flight {
    const Collective* collective = nullptr;  ///< Null while the flight is free.
    Event done;
  };

  bool busy() const { return std::ranges::count(flights_, nullptr, &Flight::collective) < std::ssize(flights_); }

  std::vector<int> peers() const {
    std::vector<int> peers = members_;
    std::erase(peers, session_->rank());
    return peers;
  }

  /// Issues the flights that have been started, as one group, calling `before` ahead of each.
  void issue(const std::function<void(const Collective&)>& before = nullptr) {
    session_->issue(handle_, [&] {
      for (const Flight* flight : unissued_) {
        if (before) before(*flight->collective);
        call_nccl(*flight->collective, rank_, size(), handle_, stream_);
      }
    });
    for (Flight* flight : unissued_) flight->done.record(stream_);
    unissued_.clear();
  }

  /// Copies `signatures` to the GPU, and finishes all earlier work: whatever time passes from here on is a peer's.
  std::shared_ptr<Signature> stage(const std::vector<Signature>& signatures) {
    const size_t bytes = signatures.size() * sizeof(Signature);
    auto slots = std::reinterpret_pointer_cast<Signature>(device_.allocate(bytes));
    device_.upload(slots.get(), signatures.data(), bytes);
    fence_.order(stream_, device_.stream());
    device_.synchronize();
    return slots;
  }

  void check_match(const Signature& theirs, int peer, const Signature& mine) const {
    if (theirs.hash == mine.hash) return;
    fail("{}", describe_mismatch(members_[peer], theirs.text, session_->rank(), mine.text));
  }

  std::vector<Signature> compare_with_all(const Collective& collective, const Signature& mine) {
    std::vector<Signature> all(size(), mine);
    const auto slots = stage(all);
    session_->awaiting({peers(), describe(collective)}, [&] {
      session_->issue(handle_, [&] {
        check_nccl(ncclAllGather(slots.get() + rank_, slots.get(), sizeof(Signature), ncclUint8, handle_, stream_));
      });
      fence_.order(stream_, device_.stream());
      device_.download(all.data(), slots.get(), all.size() * sizeof(Signature));
    });
    for (int peer = 0; peer < size(); ++peer) check_match(all[peer], peer, mine);
    return all;
  }

  void pass_signature(Kind kind, Signature* slot, int peer) {
    check_nccl(kind == Kind::send ? ncclSend(slot, sizeof(Signature), ncclUint8, peer, handle_, stream_)
                                  : ncclRecv(slot, sizeof(Signature), ncclUint8, peer, handle_, stream_));
  }

  /// NCCL connects each direction on its first use, and holds back a whole group until the peer does likewise. The two
  /// ends may group their messages differently, so ranks connect both ways when they first meet.
  void greet(const std::vector<int>& peers, const NcclSession::Awaited& awaited, const Signature& any) {
    const auto slots = stage(std::vector(peers.size() + 1, any));
    session_->awaiting(awaited, [&] {
      session_->issue(handle_, [&] {
        for (size_t i = 0; i < peers.size(); ++i) {
          pass_signature(Kind::send, slots.get(), peers[i]);
          pass_signature(Kind::receive, slots.get() + 1 + i, peers[i]);
        }
      });
    });
    fence_.order(stream_, device_.stream());
  }

  /// A signature travels just ahead of its message, in the same group. NCCL runs a group's n-th send to a peer beside
  /// its n-th receive, and only then the next pair, so no message leaves until the first signatures have arrived.
  /// A mismatch can hang the group, so the host looks at the signatures while it waits.
  void issue_paired() {
    if (device_.graphs().capturing()) return issue();
    NcclSession::Awaited awaited{.what = describe(*unissued_.front()->collective), .together = false};
    std::vector<Signature> mine;
    std::vector<int> peers, strangers;
    for (const Flight* flight : unissued_) {
      const int peer = peers.emplace_back(flight->collective->peer);
      mine.emplace_back(*flight->collective);
      if (std::ranges::count(peers, peer) == 1) awaited.ranks.push_back(members_[peer]);
      if (greeted_.insert(peer).second) strangers.push_back(peer);
    }
    if (!strangers.empty()) greet(strangers, awaited, mine.front());

    std::vector<Signature> theirs = mine;
    const auto slots = stage(mine);
    const auto look = [&] { device_.download(theirs.data(), slots.get(), theirs.size() * sizeof(Signature)); };
    const Event& done = unissued_.back()->done;
    session_->awaiting(awaited, [&] {
      Signature* slot = slots.get();
      issue([&](const Collective& message) { pass_signature(message.kind, slot++, message.peer); });
      device_.wait_until([&] {
        look();
        return done.reached() || !std::ranges::equal(theirs, mine, {}, &Signature::hash, &Signature::hash);
      });
    });
    look();
    session_->guarded([&] {  // It aborts before the slots are freed.
      for (size_t i = 0; i < peers.size(); ++i) check_match(theirs[i], peers[i], mine[i]);
    });
  }

  std::shared_ptr<NcclSession> session_;
  CudaDevice& device_ = session_->device();
  cudaStream_t stream_ = device_.communication_stream();
  ncclComm_t handle_;
  std::vector<int> members_;  ///< Their ranks in the job.
  int rank_;
  std::deque<Flight> flights_;  ///< A ticket is an index.
  std::vector<Flight*> unissued_;
  std::set<int> greeted_;
  Event fence_;
};

}  // namespace

std::string nccl_unique_id() {
  ncclUniqueId id;
  check_nccl(ncclGetUniqueId(&id));
  return {id.internal, sizeof id.internal};
}

std::unique_ptr<Communicator> make_nccl_communicator(Device& device, const std::string& unique_id, int rank,
                                                     const std::shared_ptr<Job>& job,
                                                     std::chrono::duration<double> timeout) {
  if (job->size() == 1) return make_solo_communicator(device);
  ncclUniqueId id;
  check(unique_id.size() == sizeof id.internal, "an NCCL id has {} bytes, not {}.", sizeof id.internal,
        unique_id.size());
  unique_id.copy(id.internal, sizeof id.internal);

  std::vector<int> members(job->size());
  std::iota(members.begin(), members.end(), 0);
  NcclSession::Awaited awaited{members, "connecting over NCCL", false};
  std::erase(awaited.ranks, rank);
  const auto session = std::make_shared<NcclSession>(device, rank, job, timeout);
  ncclComm_t world = nullptr;
  session->awaiting(awaited, [&] { world = session->connect(id); });
  return std::make_unique<NcclCommunicator>(session, world, std::move(members));
}

}  // namespace weft
