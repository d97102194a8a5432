#pragma once

#include <memory>
#include <vector>

#include "weft/mesh/segments.h"
#include "weft/mesh/tcp/transport.h"

namespace weft::detail::process {

/// Two or more of a job's ranks, as one of them sees it. A member is a rank's index in the group.
struct TcpGroup {
  std::shared_ptr<Transport> transport;
  std::shared_ptr<Job> job;
  std::vector<int> ranks;  ///< Each member's rank in the job.
  int self = 0;

  int size() const { return static_cast<int>(ranks.size()); }
};

/// Carries out one collective at a time. Every member sends straight from its input into its peers' outputs. To make a
/// sum, the member that needs it receives all the terms and adds them in rank order, so the bits are those of threads.
/// A large all-reduce takes two rounds: each member sums one part, and then they all share their parts.
///
/// The object keeps its memory from one collective to the next, so repeating a collective allocates nothing.
class TcpCollective final : public Operation {
 public:
  explicit TcpCollective(const TcpGroup& group) : group_(group), exchanges_(group.size() - 1) {}

  bool idle() const { return collective_ == nullptr; }

  /// `tag` is the same for all the members' parts in this collective, and different for every other collective.
  void start(const Collective& collective, uint64_t tag);
  void wait(Deadline deadline);

  std::span<PeerExchange> exchanges() override;
  bool finish_round() override;

 private:
  /// A sum that this member makes.
  struct Sum {
    const std::byte* own_term;
    std::byte* output;
    int64_t count;
    DType dtype;
  };

  void plan_receives();
  void plan_sends();
  void copy_own_parts() const;
  void add_up();
  void plan_second_round();
  /// The ranks in the job whose exchanges with this one have not finished.
  std::vector<int> awaited_ranks();

  /// Calls `visit(member)` for each of the other members.
  template <class Visit>
  void for_each_peer(const Visit& visit) const;
  /// Calls `visit(member, data)` with the place where each peer's term of `sum` is received, and advances `scratch`.
  template <class Visit>
  void place_terms(const Sum& sum, std::byte*& scratch, const Visit& visit) const;
  PeerExchange& exchange_with(int member);

  bool takes_two_rounds(const TransferSegment& segment) const;
  /// The part of `segment` that `member` receives in the first round: all of it, unless it takes two rounds.
  TransferSegment part_of(const TransferSegment& segment, int member) const;
  const std::byte* input_of(const TransferSegment& segment) const;
  std::byte* output_of(const TransferSegment& segment) const;
  size_t bytes_of(const TransferSegment& segment) const;

  const TcpGroup& group_;
  const Collective* collective_ = nullptr;
  bool in_second_round_ = false;
  std::vector<TransferSegment> segments_;
  std::vector<PeerExchange> exchanges_;  ///< In the order of `for_each_peer`.
  std::vector<Sum> sums_;
  std::vector<const void*> terms_;
  std::vector<std::byte> scratch_;
};

}  // namespace weft::detail::process
