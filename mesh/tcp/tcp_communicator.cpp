#include <algorithm>
#include <array>
#include <deque>

#include "weft/mesh/tcp/tcp_collective.h"
#include "weft/runtime/error.h"

namespace weft::process {
namespace {

/// All the communicators of a job share its connections, and keep their messages apart by tag.
class MessageCommunicator final : public Communicator {
 public:
  MessageCommunicator(Device& device, Group group, uint64_t tag)
      : device_(device), group_(std::move(group)), tag_(tag), exchanged_(group_.size()) {}
  ~MessageCommunicator() override { abandon(); }

  int rank() const override { return group_.self; }
  int size() const override { return group_.size(); }

  Ticket start(const Collective& collective) override {
    const Ticket ticket = std::ranges::find_if(flights_, &TcpCollective::idle) - flights_.begin();
    if (ticket == flights_.size()) flights_.emplace_back(group_);
    fail_job_on_error([&] {
      group_.job->check();
      check_well_formed(collective, rank(), size());
      flights_[ticket].start(collective, next_tag(collective));
    });
    return ticket;
  }

  void wait(Ticket ticket, Deadline deadline) override {
    fail_job_on_error([&] {
      group_.job->check();
      check(ticket < flights_.size() && !flights_[ticket].idle(), "wait: that collective is not in flight.");
      flights_[ticket].wait(deadline);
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
    Group group{group_.transport, group_.job};
    for (const auto& [its_color, its_key, member] : choices) {
      if (member == rank()) group.self = group.size();
      if (its_color == color) group.ranks.push_back(group_.ranks[member]);
    }
    if (group.size() == 1) return make_solo_communicator(device_);
    return std::make_unique<MessageCommunicator>(device_, std::move(group), hash_combine(tag_, ~collectives_));
  }

  void abandon() noexcept override {
    if (!std::ranges::all_of(flights_, &TcpCollective::idle)) halt();
  }

 private:
  /// Members count collectives alike, and each pair counts the messages that go each way.
  uint64_t next_tag(const Collective& collective) {
    if (!is_point_to_point(collective.kind)) return hash_combine(tag_, collectives_++);
    const bool sending = collective.kind == Collective::Kind::send;
    return hash_combine(hash_combine(~tag_, sending ? rank() : collective.peer),
                        exchanged_[collective.peer][sending]++);
  }

  template <class Call>
  void fail_job_on_error(const Call& call) {
    try {
      call();
    } catch (...) {
      group_.job->record_error(std::current_exception());
      halt();
      throw;
    }
  }

  void halt() noexcept {
    group_.transport->shut_down();
    for (TcpCollective& flight : flights_) flight.abandon();
  }

  Device& device_;
  const Group group_;
  const uint64_t tag_;
  uint64_t collectives_ = 0;
  std::vector<std::array<uint64_t, 2>> exchanged_;  ///< With each member: messages received, and sent.
  std::deque<TcpCollective> flights_;               ///< By ticket.
};

}  // namespace

std::unique_ptr<Communicator> make_message_communicator(Device& device, std::shared_ptr<Transport> transport,
                                                        std::shared_ptr<Job> job, int rank, Deadline deadline) {
  if (job->size() == 1) return make_solo_communicator(device);
  Group group{std::move(transport), std::move(job), {}, rank};
  while (group.size() < group.job->size()) group.ranks.push_back(group.size());
  auto world = std::make_unique<MessageCommunicator>(device, std::move(group), 1);
  // A rank that left at once would break the connections that others are still making.
  const Collective barrier{.kind = Collective::Kind::all_gather, .label = "connecting"};
  world->wait(world->start(barrier), deadline);
  return world;
}

}  // namespace weft::process
