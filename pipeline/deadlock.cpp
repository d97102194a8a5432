#include "weft/pipeline/deadlock.h"

#include <algorithm>
#include <deque>
#include <utility>

#include "weft/runtime/error.h"

namespace weft {
namespace {

struct Pending {
  Message message;
  int64_t bytes = 0;
};

/// Groups of messages, each of which must finish before the next begins.
using Queue = std::deque<std::vector<Pending>>;

Queue queue_of(const Program& program) {
  Queue queue;
  bool group_is_open = false;
  for (const Instruction& instruction : program) {
    const bool starts_message = instruction.action.message && instruction.phase != Instruction::Phase::wait;
    if (starts_message) {
      if (!group_is_open) queue.emplace_back();
      Pending& pending = queue.back().emplace_back(Pending{*instruction.action.message});
      for (const Use& use : instruction.uses) pending.bytes += use.view.size() * size_of(use.view.dtype);
    }
    group_is_open = starts_message && instruction.phase == Instruction::Phase::start;
  }
  return queue;
}

/// Completes the oldest send from one stage to another, if both ends have reached it.
bool deliver(std::vector<Queue>& queues, int from, int to) {
  if (queues[from].empty() || queues[to].empty()) return false;
  auto &sender = queues[from].front(), &receiver = queues[to].front();
  const auto oldest = [](std::vector<Pending>& group, bool outgoing, int peer) {
    return std::ranges::find_if(
        group, [&](const Pending& p) { return p.message.outgoing == outgoing && p.message.peer == peer; });
  };
  const auto send = oldest(sender, true, to), receive = oldest(receiver, false, from);
  if (send == sender.end() || receive == receiver.end()) return false;
  if (oldest(sender, false, to) != sender.end() && oldest(receiver, true, from) == receiver.end()) return false;
  check(send->bytes == receive->bytes, "pipeline: stage {} sends {} bytes where stage {} receives {}.", from,
        send->bytes, to, receive->bytes);
  sender.erase(send);
  receiver.erase(receive);
  for (const int stage : {from, to}) {
    if (queues[stage].front().empty()) queues[stage].pop_front();
  }
  return true;
}

}  // namespace

void check_no_deadlock(std::span<const Program* const> stages) {
  std::vector<Queue> queues;
  for (const Program* program : stages) queues.push_back(queue_of(*program));
  const auto count = static_cast<int>(queues.size());
  for (bool moved = true; std::exchange(moved, false);) {
    for (int from = 0; from < count; ++from) {
      for (int to = 0; to < count; ++to) moved |= from != to && deliver(queues, from, to);
    }
  }
  std::string stuck;
  for (int stage = 0; stage < count; ++stage) {
    if (queues[stage].empty()) continue;
    const auto [outgoing, peer] = queues[stage].front().front().message;
    stuck += fmt::format("{}stage {} waits to {} stage {}", stuck.empty() ? "" : "; ", stage,
                         outgoing ? "send to" : "receive from", peer);
  }
  check(stuck.empty(), "pipeline: the schedule would deadlock: {}.", stuck);
}

}  // namespace weft
