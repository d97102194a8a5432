#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "weft/runtime/program.h"

namespace weft::detail {

/// Where a program's temporaries lie in its arena. Two share memory only if their lifetimes don't meet.
struct MemoryPlan {
  struct Slot {
    size_t offset = 0;
    size_t last_use = 0;                 ///< An index into the program.
    const Allocation* lender = nullptr;  ///< If it is set, `offset` counts from there and not from the arena's start.
  };

  std::unordered_map<const Allocation*, Slot> slots;
  size_t bytes = 0;
  size_t live_bytes = 0;  ///< The most that is in use at once. The rest of `bytes` is gaps.
};

/// Takes O(n log n) time in the number of allocations.
///
/// `lenders` are lasting memory, such as the gradients. Where the program overwrites a part of one before it reads it,
/// that part is idle until then, and holds temporaries that would otherwise be in the arena.
MemoryPlan plan_memory(const Program& program, std::span<const Allocation* const> lenders = {});

}  // namespace weft::detail
