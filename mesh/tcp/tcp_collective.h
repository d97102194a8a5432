#pragma once

#include <atomic>
#include <future>
#include <memory>
#include <vector>

#include "weft/mesh/collective_checks.h"
#include "weft/mesh/segments.h"
#include "weft/mesh/tcp/transport.h"

namespace weft::process {

/// Two or more of a job's ranks, as one of them sees it.
struct Group {
  std::shared_ptr<Transport> transport;
  std::shared_ptr<Job> job;
  std::vector<int> ranks;  ///< The members' ranks in the job.
  int self = 0;

  int size() const { return static_cast<int>(ranks.size()); }
};

/// Carries out one collective at a time as messages between pairs of members, straight from inputs to outputs.
/// It keeps its scratch memory from one to the next.
class TcpCollective {
 public:
  explicit TcpCollective(const Group& group) : group_(group), headers_(group.size()) {}

  bool idle() const { return collective_ == nullptr; }

  /// `tag` is the same for all parts of this collective, and no other's.
  void start(const Collective& collective, uint64_t tag);
  void wait(Deadline deadline);
  /// Once the transport is shut down: returns when nothing touches the collective's buffers.
  void abandon() noexcept { relay_ = {}; }

 private:
  struct Pending {
    int member;
    std::unique_ptr<Transport::Message> message;
  };

  /// What this member adds up.
  struct Sum {
    const std::byte* own;
    std::byte* output;
    int64_t count;
    DType dtype;
  };

  void exchange_headers(uint64_t tag);
  void post_receives();
  void post_sends();
  void copy_own_parts() const;
  void finish(Deadline deadline);
  void share_sums(Deadline deadline);

  /// Calls `visit(member, data)` with the place of each member's term of `sum`.
  template <class Visit>
  void place_terms(const Sum& sum, std::byte*& scratch, const Visit& visit) const;
  template <class Visit>
  void for_each_peer(const Visit& visit) const;
  /// Whether members each sum a part of this segment and then share the results, and which part is `member`'s.
  bool is_shared(const TransferSegment& segment) const;
  TransferSegment part_of(const TransferSegment& segment, int member) const;

  const std::byte* input_of(const TransferSegment& segment) const;
  std::byte* output_of(const TransferSegment& segment) const;
  size_t bytes_of(const TransferSegment& segment) const;
  void send(int member, const void* data, size_t bytes);
  void receive(int member, void* data, size_t bytes);
  void await(std::vector<Pending>& messages, Deadline deadline);
  [[noreturn]] void give_up(Transport::Outcome outcome, int member) const;

  const Group& group_;
  const Collective* collective_ = nullptr;
  uint64_t data_tag_ = 0;
  std::vector<TransferSegment> segments_;
  std::vector<CollectiveSummary> headers_;
  std::vector<Sum> sums_;
  std::vector<const void*> terms_;
  std::vector<std::byte> scratch_;
  std::vector<Pending> header_messages_, data_messages_;
  std::atomic<int> awaited_ = 0;
  /// Runs a collective that has a second round, so that peers need not wait for this rank's `wait`.
  std::future<void> relay_;
};

}  // namespace weft::process
