#include "weft/analysis/arena_trace.h"

#include <algorithm>
#include <bit>
#include <unordered_set>

#include "weft/runtime/address_space.h"

namespace weft::detail {
namespace {

/// An arena, in the middle of a trace.
struct ArenaState {
  void play(std::span<const ArenaTrace::Request> requests) {
    for (const auto& [bytes, age_order] : requests) {
      if (!age_order) {
        offsets.push_back(space.take(bytes));
        continue;
      }
      space.give_back(offsets[*age_order], bytes);
      offsets.erase(offsets.begin() + static_cast<ptrdiff_t>(*age_order));
    }
  }

  /// Plays `stretch` so many times. Once a state recurs, whole cycles are skipped (Brent's algorithm).
  void repeat(std::span<const ArenaTrace::Request> stretch, uint64_t times) {
    std::vector<size_t> earlier_offsets = offsets;
    size_t earlier_size = space.size();
    for (uint64_t done = 1, earlier = 0; done <= times; ++done) {
      play(stretch);
      if (offsets == earlier_offsets && space.size() == earlier_size) times = done + (times - done) % (done - earlier);
      if (!std::has_single_bit(done)) continue;
      earlier = done;
      earlier_offsets = offsets;
      earlier_size = space.size();
    }
  }

  AddressSpace space;
  std::vector<size_t> offsets;  ///< Of the live allocations, oldest first.
};

}  // namespace

ArenaTrace::ArenaTrace(const Executable& executable) {
  const Program& program = executable.program();
  std::unordered_set<const Allocation*> born;
  std::vector<const Allocation*> live;
  for (size_t i = 0; i < program.size(); ++i) {
    for (const Use& use : program[i].uses) {
      const Allocation* allocation = use.allocation.get();
      if (!allocation || !allocation->in_arena() || !born.insert(allocation).second) continue;
      live.push_back(allocation);
      requests_.push_back({Device::footprint(allocation->bytes)});
    }
    for (const Use& use : program[i].uses) {
      const Allocation* allocation = use.allocation.get();
      if (!born.contains(allocation) || executable.memory_plan().slots.at(allocation).last_use != i) continue;
      const auto place = std::ranges::find(live, allocation);
      requests_.push_back({Device::footprint(allocation->bytes), place - live.begin()});
      live.erase(place);
      born.erase(allocation);
    }
  }
}

std::optional<size_t> ArenaTrace::extended_bytes(const ArenaTrace& shorter, int64_t more) const {
  const std::span<const Request> all = requests_, fewer = shorter.requests_;
  if (all.size() < fewer.size()) return std::nullopt;
  const size_t period = all.size() - fewer.size(), place = std::ranges::mismatch(fewer, all).in1 - fewer.begin();
  const std::span<const Request> stretch = all.subspan(place, period), rest = all.subspan(place + period);
  const auto takes = [](const Request& request) { return !request.age_order; };
  const bool repeats = place >= period && std::ranges::equal(stretch, all.subspan(place - period, period)) &&
                       std::ranges::equal(rest, fewer.subspan(place)) &&
                       2 * static_cast<size_t>(std::ranges::count_if(stretch, takes)) == period;
  if (!repeats) return std::nullopt;

  ArenaState arena;
  arena.play(all.first(place));
  arena.repeat(stretch, 1 + more);
  arena.play(rest);
  return arena.space.size();
}

}  // namespace weft::detail
