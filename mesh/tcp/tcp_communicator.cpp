#include "weft/mesh/tcp/tcp_communicator.h"

#include <algorithm>
#include <array>
#include <deque>

#include "weft/mesh/tcp/tcp_collective.h"
#include "weft/runtime/error.h"

namespace weft::detail::process {
namespace {

/// All the communicators of a job share its connections, and keep their messages apart by tag.
class TcpCommunicator final : public Communicator {
 public:
  TcpCommunicator(Device& device, TcpGroup group, uint64_t tag)
      : device_(device), group_(std::move(group)), tag_(tag), exchanged_(group_.size()) {}
  ~TcpCommunicator() override { abandon(); }

  int rank() const override { return group_.self; }
  int size() const override { return group_.size(); }

  Ticket start(const Collective& collective) override {
    const Ticket ticket = std::ranges::find_if(slots_, &TcpCollective::idle) - slots_.begin();
    if (ticket == slots_.size()) slots_.emplace_back(group_);
    fail_job_on_error([&] {
      check_well_formed(collective, rank(), size());
      slots_[ticket].start(collective, next_tag(collective));
    });
    return ticket;
  }

  void wait(Ticket ticket, Deadline deadline) override {
    fail_job_on_error([&] {
      check(ticket < slots_.size() && !slots_[ticket].idle(), "wait: that collective is not in flight.");
      slots_[ticket].wait(deadline);
    });
  }

  std::unique_ptr<Communicator> split(int color, int key, Deadline deadline) override {
    using Choice = std::array<int32_t, 3>;
    const Choice own{color, key, rank()};
    std::vector<Choice> choices(size());
    const Collective gather{.kind = Collective::Kind::all_gather,
                            .transfers = {{&own, choices.data(), DType::i32, std::vector<int64_t>(size(), own.size())}},
                            .label = "a new communicator"};
    wait(start(gather), deadline);

    std::ranges::sort(choices);
    TcpGroup group{group_.transport, group_.job};
    for (const auto& [its_color, its_key, member] : choices) {
      if (member == rank()) group.self = group.size();
      if (its_color == color) group.ranks.push_back(group_.ranks[member]);
    }
    if (group.size() == 1) return make_solo_communicator(device_);
    return std::make_unique<TcpCommunicator>(device_, std::move(group), hash_combine(tag_, ~collectives_));
  }

  void abandon() noexcept override {
    if (!std::ranges::all_of(slots_, &TcpCollective::idle)) group_.transport->shut_down();
  }

 private:
  /// All the members start the same collectives, so they can number them alike without talking. Sends and receives
  /// involve only two members, so each pair numbers those separately, in each direction.
  uint64_t next_tag(const Collective& collective) {
    if (!is_point_to_point(collective.kind)) return hash_combine(tag_, collectives_++);
    const bool sending = collective.kind == Collective::Kind::send;
    return hash_combine(hash_combine(~tag_, sending ? rank() : collective.peer),
                        exchanged_[collective.peer][sending]++);
  }

  /// Calls `call`, unless the job has failed. After an error the caller will unwind and free its buffers, so the
  /// transport is stopped first.
  template <class Call>
  void fail_job_on_error(const Call& call) {
    try {
      group_.job->check();
      check(!group_.transport->is_shut_down(), "this rank's collectives were abandoned after an error.");
      call();
    } catch (const std::exception& error) {
      group_.job->record_error(error.what());
      group_.transport->shut_down();
      throw Error(group_.job->message());
    }
  }

  Device& device_;
  const TcpGroup group_;
  const uint64_t tag_;
  uint64_t collectives_ = 0;
  std::vector<std::array<uint64_t, 2>> exchanged_;  ///< With each member: messages received, and sent.
  std::deque<TcpCollective> slots_;                 ///< By ticket.
};

}  // namespace

std::unique_ptr<Communicator> make_tcp_communicator(Device& device, const std::shared_ptr<Job>& job, int rank,
                                                    std::vector<Descriptor> sockets) {
  if (job->size() == 1) return make_solo_communicator(device);
  TcpGroup group{std::make_shared<Transport>(job, std::move(sockets)), job, {}, rank};
  while (group.size() < job->size()) group.ranks.push_back(group.size());
  return std::make_unique<TcpCommunicator>(device, std::move(group), /*tag=*/1);
}

}  // namespace weft::detail::process
