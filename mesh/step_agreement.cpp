#include "weft/mesh/step_agreement.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <numeric>
#include <set>
#include <utility>

#include "weft/mesh/agreement.h"
#include "weft/mesh/coordinates.h"
#include "weft/mesh/host_exchange.h"
#include "weft/runtime/error.h"

namespace weft::detail {
namespace {

/// An entry of a log, whose description follows it. It has no padding, so equal logs have equal bytes.
struct EntryHeader {
  AxisSet axes = 0;
  uint64_t description_bytes = 0;
  int32_t peer_offset = 0;
  CollectiveKind kind = CollectiveKind::all_reduce;
  /// Set for a send or receive that starts right after the start of another, so that both are in flight together.
  bool with_previous = false;
  uint16_t unused = 0;
};

struct LogEntry : EntryHeader {
  std::string_view description;
};

using Entries = std::vector<LogEntry>;

Entries parse_log(std::string_view bytes) {
  Entries entries;
  while (!bytes.empty()) {
    EntryHeader header;
    std::memcpy(&header, bytes.data(), sizeof header);
    entries.push_back({header, bytes.substr(sizeof header, header.description_bytes)});
    bytes.remove_prefix(sizeof header + header.description_bytes);
  }
  return entries;
}

/// Ranks that stand for the whole mesh. If two coordinates of an axis have the same logs all across the other axes,
/// their ranks behave alike, and the first stands for both. An axis with sends keeps all its coordinates.
std::vector<int> representative_ranks(const MeshShape& mesh, const std::vector<size_t>& log_of, AxisSet with_sends) {
  std::vector<int> ranks{0};
  int stride = rank_count(mesh);
  for (int axis = 0; axis < std::ssize(mesh); ++axis) {
    const int size = mesh[axis].size;
    stride /= size;
    std::vector<std::vector<size_t>> planes(size);
    for (int rank = 0; rank < std::ssize(log_of); ++rank) planes[rank / stride % size].push_back(log_of[rank]);
    std::set<std::vector<size_t>> seen;
    const std::vector<int> outer = std::exchange(ranks, {});
    for (int coordinate = 0; coordinate < size; ++coordinate) {
      if (!seen.insert(planes[coordinate]).second && !(with_sends & axis_bit(axis))) continue;
      for (const int rank : outer) ranks.push_back(rank + coordinate * stride);
    }
  }
  std::ranges::sort(ranks);
  return ranks;
}

/// Plays through the logs of some ranks, under the strictest rules that any back end has.
class Rehearsal {
 public:
  Rehearsal(const MeshShape& mesh, const std::map<int, const Entries*>& logs) : mesh_(mesh) {
    for (const auto& [rank, entries] : logs) {
      ranks_.emplace(rank, Progress{entries});
      for (const LogEntry& entry : *entries) {
        if (!is_point_to_point(entry.kind)) groups_.try_emplace(entry.axes);
      }
    }
    for (auto& [axes, groups] : groups_) {
      for (const auto& [rank, entries] : logs) groups[first_along(mesh, rank, axes)].push_back(rank);
    }
  }

  /// Compares each rank's collectives in a group with those of the group's first rank.
  std::string find_mismatch() const {
    for (const auto& [axes, groups] : groups_) {
      for (const auto& [first, members] : groups) {
        const std::string expected = members.size() > 1 ? list_collectives(first, axes) : "";
        for (const int rank : std::span(members).subspan(1)) {
          const std::string own = list_collectives(rank, axes);
          if (own == expected) continue;
          return describe_difference("the collectives over " + to_string(axes_in(mesh_, axes)), first, expected, rank,
                                     own);
        }
      }
    }
    return {};
  }

  std::string play() {
    for (auto& [rank, progress] : ranks_) progress.advance();
    for (bool moved = true; std::exchange(moved, false) && mismatch_.empty();) {
      for (auto& [rank, progress] : ranks_) {
        while (mismatch_.empty() && take_step(rank, progress)) moved = true;
      }
    }
    return mismatch_.empty() ? describe_deadlock() : mismatch_;
  }

 private:
  struct Progress {
    const Entries* entries;
    size_t next = 0;
    /// One collective, or the sends and receives that were started together. It is empty at the end of the log.
    std::vector<const LogEntry*> pending;

    void advance() {
      while (next < entries->size() && (pending.empty() || (*entries)[next].with_previous)) {
        pending.push_back(&(*entries)[next++]);
      }
    }
    void complete(const LogEntry* entry) {
      std::erase(pending, entry);
      if (pending.empty()) advance();
    }
    const LogEntry* oldest(CollectiveKind kind, int peer_offset) const {
      const auto found = std::ranges::find_if(
          pending, [&](const LogEntry* entry) { return entry->kind == kind && entry->peer_offset == peer_offset; });
      return found == pending.end() ? nullptr : *found;
    }
  };

  std::string list_collectives(int rank, AxisSet axes) const {
    std::string lines;
    for (const LogEntry& entry : *ranks_.at(rank).entries) {
      if (entry.axes == axes && !is_point_to_point(entry.kind)) (lines += entry.description) += '\n';
    }
    return lines;
  }

  bool take_step(int rank, Progress& progress) {
    for (const LogEntry* entry : progress.pending) {
      if (!is_point_to_point(entry->kind)) return join_collective(rank, entry->axes);
      if (entry->kind == CollectiveKind::send && deliver(rank, entry->peer_offset)) return true;
    }
    return false;
  }

  bool join_collective(int rank, AxisSet axes) {
    const std::vector<int>& members = groups_.at(axes).at(first_along(mesh_, rank, axes));
    const auto has_arrived = [&](int member) {
      const auto& pending = ranks_.at(member).pending;
      return !pending.empty() && pending[0]->axes == axes && !is_point_to_point(pending[0]->kind);
    };
    if (!std::ranges::all_of(members, has_arrived)) return false;
    for (const int member : members) ranks_.at(member).complete(ranks_.at(member).pending[0]);
    return true;
  }

  bool deliver(int from, int offset) {
    Progress &sender = ranks_.at(from), &receiver = ranks_.at(from + offset);
    const LogEntry* send = sender.oldest(CollectiveKind::send, offset);
    const LogEntry* receive = receiver.oldest(CollectiveKind::receive, -offset);
    // NCCL may hold a send back until the peer has started the reply that the sender is also waiting for.
    const bool awaits_reply =
        sender.oldest(CollectiveKind::receive, offset) && !receiver.oldest(CollectiveKind::send, -offset);
    if (receive == nullptr || awaits_reply) return false;
    if (send->description != receive->description) {
      mismatch_ = fmt::format("ranks disagree: rank {} sends {}, where rank {} expects {}.", from, send->description,
                              from + offset, receive->description);
    }
    sender.complete(send);
    receiver.complete(receive);
    return true;
  }

  std::string describe_deadlock() const {
    constexpr size_t kMostRanks = 4;
    std::string text;
    size_t listed = 0;
    for (const auto& [rank, progress] : ranks_) {
      if (progress.pending.empty() || listed++ >= kMostRanks) continue;
      const LogEntry& entry = *progress.pending[0];
      text += fmt::format("{}rank {} waits ", text.empty() ? "" : "; ", rank);
      text += is_point_to_point(entry.kind)
                  ? fmt::format("to {} rank {}", entry.kind == CollectiveKind::send ? "send to" : "receive from",
                                rank + entry.peer_offset)
                  : fmt::format("over {} in {}", to_string(axes_in(mesh_, entry.axes)), entry.description);
    }
    if (text.empty()) return text;
    return "the step would deadlock: " + text +
           ". Ranks must start their collectives in the same order, and a send must meet its receive.";
  }

  const MeshShape& mesh_;
  std::map<int, Progress> ranks_;
  std::map<AxisSet, std::map<int, std::vector<int>>> groups_;  ///< The members, by the axes and the first rank.
  std::string mismatch_;
};

}  // namespace

void CommunicationLog::add(const Program& program, std::string_view name, int64_t repeats) {
  const std::string place = fmt::format(" in {}{}", name, repeats > 1 ? fmt::format(", {} times", repeats) : "");
  bool after_start = false;
  for (const Instruction& instruction : program) {
    const bool is_message = instruction.is_point_to_point();
    if (instruction.starts_collective()) {
      const Communication& communication = *instruction.communication();
      const std::string description = communication.description + (is_message ? "" : place);
      const EntryHeader header{communication.axes, description.size(), communication.peer_offset, communication.kind,
                               is_message && after_start};
      bytes_.append(reinterpret_cast<const char*>(&header), sizeof header).append(description);
    }
    after_start = is_message && instruction.phase == Instruction::Phase::start;
  }
}

std::string find_disagreement(const MeshShape& mesh, const std::vector<std::string>& logs,
                              const std::vector<size_t>& log_of) {
  std::vector<Entries> parsed;
  AxisSet with_sends = 0;
  for (const std::string& log : logs) {
    for (const LogEntry& entry : parsed.emplace_back(parse_log(log))) {
      if (is_point_to_point(entry.kind)) with_sends |= entry.axes;
    }
  }
  std::map<int, const Entries*> chosen;
  for (const int rank : representative_ranks(mesh, log_of, with_sends)) chosen.emplace(rank, &parsed[log_of[rank]]);
  Rehearsal rehearsal(mesh, chosen);
  const std::string mismatch = rehearsal.find_mismatch();
  return mismatch.empty() ? rehearsal.play() : mismatch;
}

void check_step_agreement(const DeviceMesh& mesh, const CommunicationLog& log) {
  if (mesh.size() == 1) return;
  // Most ranks have the same log as some other, so only the first that has each sends it.
  const char* const label = "a comparison of the ranks' steps";
  const std::vector<size_t> hashes = all_gather_values(mesh, std::hash<std::string>()(log.bytes()), label);
  std::map<size_t, size_t> first_with_hash;
  std::vector<size_t> log_of(hashes.size());
  for (size_t rank = 0; rank < hashes.size(); ++rank) {
    log_of[rank] = first_with_hash.try_emplace(hashes[rank], rank).first->second;
  }
  const bool is_first = std::cmp_equal(log_of[mesh.rank()], mesh.rank());
  const std::string problem =
      find_disagreement(mesh.shape(), all_gather_text(mesh, is_first ? log.bytes() : "", label), log_of);
  check(problem.empty(), "{}", problem);
}

}  // namespace weft::detail
