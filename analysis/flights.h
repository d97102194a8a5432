#pragma once

#include <algorithm>
#include <tuple>
#include <vector>

#include "weft/runtime/program.h"

namespace weft {

/// Pairs waits with their starts, for a reader who meets a program's instructions in order.
class Flights {
 public:
  /// Notes a start under `index`. For a wait, returns the index of its start; for anything else, `index`.
  size_t start_of(const Instruction& instruction, size_t index) {
    const Key key{instruction.action.lane,
                  instruction.uses.empty() ? nullptr : instruction.uses.back().allocation.get(),
                  instruction.context.batch};
    if (instruction.phase == Instruction::Phase::start) open_.emplace_back(key, index);
    if (instruction.phase != Instruction::Phase::wait) return index;
    const auto flight = std::ranges::find(open_, key, &std::pair<Key, size_t>::first);
    if (flight == open_.end()) return index;
    index = flight->second;
    open_.erase(flight);
    return index;
  }

 private:
  using Key = std::tuple<const void*, const Allocation*, uint64_t>;

  std::vector<std::pair<Key, size_t>> open_;
};

}  // namespace weft
