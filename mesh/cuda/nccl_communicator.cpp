#include <algorithm>
#include <deque>
#include <numeric>
#include <set>
#include <utility>

#include "weft/mesh/collective_checks.h"
#include "weft/mesh/cuda/backends.h"
#include "weft/mesh/cuda/nccl_calls.h"
#include "weft/mesh/cuda/nccl_session.h"
#include "weft/mesh/cuda/nccl_setup.h"
#include "weft/runtime/error.h"

namespace weft::detail {
namespace {

using Kind = Collective::Kind;

/// What a rank tells its peers about the collective that it is starting.
struct CollectiveHeader : CollectiveSummary {
  using CollectiveSummary::CollectiveSummary;

  int color = 0, key = 0;  ///< Of a split.
};

/// NCCL hangs or corrupts memory when ranks disagree, so outside a graph they first compare headers, which the host
/// waits for. A graph holds only the collectives themselves: it repeats a run that was checked.
class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(std::shared_ptr<NcclSession> session, NcclComm comm, std::vector<int> members)
      : session_(std::move(session)),
        comm_(comm),
        members_(std::move(members)),
        rank_(static_cast<int>(std::ranges::find(members_, session_->rank()) - members_.begin())) {}

  ~NcclCommunicator() override { abandon(); }

  int rank() const override { return rank_; }
  int size() const override { return static_cast<int>(members_.size()); }

  /// NCCL's sends and receives are kernels, which take multiprocessors from the GEMM that they would hide behind.
  bool suits_async_tp() const override { return false; }

  Ticket start(const Collective& collective) override {
    const Ticket ticket = std::ranges::find(pending_, nullptr, &PendingOp::collective) - pending_.begin();
    session_->guarded([&] {
      check_well_formed(collective, rank_, size());
      const bool paired = is_point_to_point(collective.kind);
      if (!paired || unissued_.empty()) session_->issue_postponed();
      if (!paired && !device_.graphs().capturing()) compare_with_all(collective, CollectiveHeader(collective));

      if (ticket == pending_.size()) pending_.emplace_back();
      pending_[ticket].collective = &collective;
      unissued_.push_back(&pending_[ticket]);
      const NcclComm& comm = comm_for(collective);
      fence_.order(device_.stream(), comm.stream);
      // A send holds the stream until its receive runs, so two ranks that send to each other need both in one group.
      paired ? session_->postpone([this] { issue_paired(); }) : issue(comm);
    });
    return ticket;
  }

  /// Only the compute stream waits here. Where the host waits, the session's timeout holds.
  void wait(Ticket ticket, Deadline /*deadline*/) override {
    session_->guarded([&] {
      check(ticket < pending_.size() && pending_[ticket].collective,
            "wait: no collective with this ticket is in flight.");
      session_->issue_postponed();
      pending_[ticket].done.block(device_.stream());
      pending_[ticket].collective = nullptr;
    });
  }

  std::unique_ptr<Communicator> split(int color, int key, Deadline /*deadline*/) override {
    std::unique_ptr<Communicator> result;
    session_->guarded([&] {
      session_->issue_postponed();
      const Collective meeting{.kind = Kind::all_gather, .label = "a new communicator"};
      CollectiveHeader mine(meeting);
      mine.color = color;
      mine.key = key;
      const std::vector<CollectiveHeader> all = compare_with_all(meeting, mine);  // This leaves nothing outstanding.

      std::vector<int> fellows;
      for (int rank = 0; rank < size(); ++rank) {
        if (all[rank].color == color) fellows.push_back(rank);
      }
      const int nccl_color = fellows.size() == 1 ? NCCL_SPLIT_NOCOLOR : fellows.front();
      std::ranges::sort(fellows, {}, [&](int rank) { return std::pair(all[rank].key, rank); });
      for (int& fellow : fellows) fellow = members_[fellow];
      session_->awaiting({peers(), describe(meeting), false}, [&] {
        const NcclComm child = session_->split(comm_.handle, nccl_color, key);
        result = child.handle ? std::make_unique<NcclCommunicator>(session_, child, fellows)
                              : make_solo_communicator(device_);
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
  struct PendingOp {
    const Collective* collective = nullptr;  ///< Null while this slot is free.
    Event done;
  };

  bool busy() const { return std::ranges::count(pending_, nullptr, &PendingOp::collective) < std::ssize(pending_); }

  std::vector<int> peers() const {
    std::vector<int> peers = members_;
    std::erase(peers, session_->rank());
    return peers;
  }

  /// NCCL starts a kernel only once all that were issued before it have started. So a gather that is queued behind a
  /// running reduce-scatter, as FSDP's are in the backward pass, would hold up the collectives of every other axis.
  /// Where there are other axes, reduce-scatters therefore get a second communicator, which the first of them makes.
  const NcclComm& comm_for(const Collective& collective) {
    if (collective.kind != Kind::reduce_scatter || size() == session_->size() || session_->has_one_stream())
      return comm_;
    if (!scatter_comm_.handle && !device_.graphs().capturing()) {
      session_->awaiting({peers(), describe(collective)},
                         [&] { scatter_comm_ = session_->split(comm_.handle, 0, rank_); });
    }
    return scatter_comm_.handle ? scatter_comm_ : comm_;
  }

  /// Issues the collectives that have been started, as one group, calling `before` ahead of each.
  void issue(const NcclComm& comm, const std::function<void(const Collective&)>& before = nullptr) {
    session_->issue(comm.handle, [&] {
      for (const PendingOp* op : unissued_) {
        if (before) before(*op->collective);
        call_nccl(*op->collective, rank_, size(), comm.handle, comm.stream);
      }
    });
    for (PendingOp* op : unissued_) op->done.record(comm.stream);
    unissued_.clear();
  }

  /// Copies `headers` to the GPU, and finishes all earlier work. Whatever time passes from here on is then a peer's,
  /// and NCCL may connect ranks, split a communicator or follow a graph, none of which it should do beside a kernel.
  std::shared_ptr<CollectiveHeader> stage(const std::vector<CollectiveHeader>& headers) {
    const size_t bytes = headers.size() * sizeof(CollectiveHeader);
    auto slots = std::reinterpret_pointer_cast<CollectiveHeader>(device_.allocate(bytes));
    device_.upload(slots.get(), headers.data(), bytes);
    device_.join_communication();
    device_.synchronize();
    return slots;
  }

  std::vector<CollectiveHeader> compare_with_all(const Collective& collective, const CollectiveHeader& mine) {
    std::vector<CollectiveHeader> all(size(), mine);
    const auto slots = stage(all);
    session_->awaiting({peers(), describe(collective)}, [&] {
      session_->issue(comm_.handle, [&] {
        check_nccl(ncclAllGather(slots.get() + rank_, slots.get(), sizeof(CollectiveHeader), ncclUint8, comm_.handle,
                                 comm_.stream));
      });
      fence_.order(comm_.stream, device_.stream());
      device_.download(all.data(), slots.get(), all.size() * sizeof(CollectiveHeader));
    });
    for (int peer = 0; peer < size(); ++peer) check_agreement(session_->rank(), mine, members_[peer], all[peer]);
    return all;
  }

  void pass_header(Kind kind, CollectiveHeader* slot, int peer) {
    check_nccl(kind == Kind::send
                   ? ncclSend(slot, sizeof(CollectiveHeader), ncclUint8, peer, comm_.handle, comm_.stream)
                   : ncclRecv(slot, sizeof(CollectiveHeader), ncclUint8, peer, comm_.handle, comm_.stream));
  }

  /// NCCL connects each direction on its first use, and holds back a whole group until the peer does likewise. The two
  /// ends may group their messages differently, so ranks connect both ways when they first meet.
  void connect_peers(const std::vector<int>& peers, const NcclSession::Awaited& awaited, const CollectiveHeader& any) {
    const auto slots = stage(std::vector(peers.size() + 1, any));
    session_->awaiting(awaited, [&] {
      session_->issue(comm_.handle, [&] {
        for (size_t i = 0; i < peers.size(); ++i) {
          pass_header(Kind::send, slots.get(), peers[i]);
          pass_header(Kind::receive, slots.get() + 1 + i, peers[i]);
        }
      });
    });
    fence_.order(comm_.stream, device_.stream());
  }

  /// A header travels just ahead of its message, in the same group. NCCL runs a group's n-th send to a peer beside
  /// its n-th receive, and only then the next pair, so no message leaves until the first headers have arrived.
  /// A mismatch can hang the group, so the host looks at the headers while it waits.
  void issue_paired() {
    if (device_.graphs().capturing()) return issue(comm_);
    NcclSession::Awaited awaited{.what = describe(*unissued_.front()->collective), .together = false};
    std::vector<CollectiveHeader> mine;
    std::vector<int> peers, unconnected;
    for (const PendingOp* op : unissued_) {
      const int peer = peers.emplace_back(op->collective->peer);
      mine.emplace_back(*op->collective);
      if (std::ranges::count(peers, peer) == 1) awaited.ranks.push_back(members_[peer]);
      if (connected_.insert(peer).second) unconnected.push_back(peer);
    }
    if (!unconnected.empty()) connect_peers(unconnected, awaited, mine.front());

    std::vector<CollectiveHeader> theirs = mine;
    const auto slots = stage(mine);
    const auto look = [&] { device_.download(theirs.data(), slots.get(), theirs.size() * sizeof(CollectiveHeader)); };
    const Event& done = unissued_.back()->done;
    session_->awaiting(awaited, [&] {
      CollectiveHeader* slot = slots.get();
      issue(comm_, [&](const Collective& message) { pass_header(message.kind, slot++, message.peer); });
      device_.wait_until([&] {
        look();
        return done.reached() ||
               !std::ranges::equal(theirs, mine, {}, &CollectiveHeader::fingerprint, &CollectiveHeader::fingerprint);
      });
    });
    look();
    session_->guarded([&] {  // It aborts before the slots are freed.
      for (size_t i = 0; i < peers.size(); ++i) {
        check_agreement(session_->rank(), mine[i], members_[peers[i]], theirs[i]);
      }
    });
  }

  std::shared_ptr<NcclSession> session_;
  CudaDevice& device_ = session_->device();
  NcclComm comm_;
  NcclComm scatter_comm_;
  std::vector<int> members_;  ///< Their ranks in the job.
  int rank_;
  std::deque<PendingOp> pending_;  ///< A ticket is an index.
  std::vector<PendingOp*> unissued_;
  std::set<int> connected_;
  Event fence_;
};

}  // namespace

std::string nccl_unique_id() {
  set_up_nccl();
  ncclUniqueId id;
  check_nccl(ncclGetUniqueId(&id));
  return {id.internal, sizeof id.internal};
}

std::unique_ptr<Communicator> make_nccl_communicator(Device& device, const std::string& unique_id, int rank,
                                                     const std::shared_ptr<Job>& job,
                                                     std::chrono::duration<double> timeout) {
  if (job->size() == 1) return make_solo_communicator(device);
  set_up_nccl();
  ncclUniqueId id;
  check(unique_id.size() == sizeof id.internal, "an NCCL id has {} bytes, not {}.", sizeof id.internal,
        unique_id.size());
  unique_id.copy(id.internal, sizeof id.internal);

  std::vector<int> members(job->size());
  std::iota(members.begin(), members.end(), 0);
  NcclSession::Awaited awaited{members, "connecting over NCCL", false};
  std::erase(awaited.ranks, rank);
  const auto session = std::make_shared<NcclSession>(device, rank, job, timeout);
  NcclComm world;
  session->awaiting(awaited, [&] { world = session->connect(id); });
  return std::make_unique<NcclCommunicator>(session, world, std::move(members));
}

}  // namespace weft::detail
