#include "weft/runtime/planner.h"

#include <algorithm>
#include <map>

#include "weft/runtime/address_space.h"
#include "weft/runtime/device.h"
#include "weft/runtime/extent.h"

namespace weft::detail {
namespace {

size_t footprint(const Allocation* allocation) { return Device::footprint(allocation->bytes); }

/// The temporaries that each instruction is the first to use, and those that it is the last to use.
struct Lifetimes {
  std::vector<std::vector<const Allocation*>> born, dying;
};

Lifetimes find_lifetimes(const Program& program, MemoryPlan& plan) {
  Lifetimes lifetimes;
  lifetimes.born.resize(program.size());
  lifetimes.dying.resize(program.size());
  for (size_t i = 0; i < program.size(); ++i) {
    for (const Use& use : program[i].uses) {
      if (!use.allocation || !use.allocation->in_arena()) continue;
      const auto [slot, is_new] = plan.slots.try_emplace(use.allocation.get());
      slot->second.last_use = i;
      if (is_new) lifetimes.born[i].push_back(slot->first);
    }
  }
  for (const auto& born : lifetimes.born) {
    for (const Allocation* allocation : born) lifetimes.dying[plan.slots[allocation].last_use].push_back(allocation);
  }
  return lifetimes;
}

/// For each instruction, the parts of `lender` that it overwrites and that nothing has used before.
std::vector<std::vector<Extent>> find_first_writes(const Program& program, const Allocation* lender) {
  std::map<size_t, size_t> used;  // Disjoint runs of bytes: from the end of each to its start.
  const auto is_first_use = [&](Extent extent) {
    const size_t runs = used.size();
    for (auto run = used.upper_bound(extent.begin); run != used.end() && run->second < extent.end;) {
      extent.begin = std::min(extent.begin, run->second);
      extent.end = std::max(extent.end, run->first);
      run = used.erase(run);
    }
    used.emplace(extent.end, extent.begin);
    return used.size() > runs;
  };
  std::vector<std::vector<Extent>> writes(program.size());
  for (size_t i = 0; i < program.size(); ++i) {
    // An instruction's reads come before its writes.
    for (const bool overwrites : {false, true}) {
      for (const Use& use : program[i].uses) {
        const Extent extent(use);
        if (use.allocation.get() != lender || (use.access == Access::write) != overwrites || extent.empty()) continue;
        if (!is_first_use(extent) || !overwrites || (use.view.rows > 1 && use.view.stride != use.view.cols)) continue;
        writes[i].push_back(extent);
      }
    }
  }
  return writes;
}

/// Adds the aligned blocks of `extent` to `space`. A block that it shares with its neighbours is added once they have
/// all come, which `shared_blocks` keeps count of in bytes. Free runs then join up wherever the extents begin.
void lend(Extent extent, AddressSpace& space, std::map<size_t, size_t>& shared_blocks) {
  constexpr size_t kBlock = Device::kAlignment;
  while (!extent.empty()) {
    const size_t block = extent.begin - extent.begin % kBlock, left = extent.end - extent.begin;
    const bool whole = block == extent.begin && left >= kBlock;
    const size_t bytes = whole ? left - left % kBlock : std::min(left, block + kBlock - extent.begin);
    if (!whole) shared_blocks[block] += bytes;
    if (whole || shared_blocks[block] == kBlock) space.give_back(block, std::max(bytes, kBlock));
    extent.begin += bytes;
  }
}

/// Goes through the program backward. Each part of the lender then comes free at its first write, and stays so.
void borrow_memory(const Program& program, const Lifetimes& lifetimes, const Allocation* lender, MemoryPlan& plan) {
  const std::vector<std::vector<Extent>> first_writes = find_first_writes(program, lender);
  AddressSpace space;
  std::map<size_t, size_t> shared_blocks;
  for (size_t i = program.size(); i-- > 0;) {
    for (const Allocation* allocation : lifetimes.dying[i]) {
      MemoryPlan::Slot& slot = plan.slots[allocation];
      if (slot.lender != nullptr || !space.has_gap_for(footprint(allocation))) continue;
      slot.offset = space.take(footprint(allocation));
      slot.lender = lender;
    }
    for (const Allocation* allocation : lifetimes.born[i]) {
      const MemoryPlan::Slot& slot = plan.slots[allocation];
      if (slot.lender == lender) space.give_back(slot.offset, footprint(allocation));
    }
    for (const Extent& extent : first_writes[i]) lend(extent, space, shared_blocks);
  }
}

}  // namespace

MemoryPlan plan_memory(const Program& program, std::span<const Allocation* const> lenders) {
  MemoryPlan plan;
  const Lifetimes lifetimes = find_lifetimes(program, plan);
  for (const Allocation* lender : lenders) borrow_memory(program, lifetimes, lender, plan);

  AddressSpace space;
  size_t live = 0;
  for (size_t i = 0; i < program.size(); ++i) {
    for (const Allocation* allocation : lifetimes.born[i]) {
      MemoryPlan::Slot& slot = plan.slots[allocation];
      if (slot.lender != nullptr) continue;
      slot.offset = space.take(footprint(allocation));
      plan.live_bytes = std::max(plan.live_bytes, live += footprint(allocation));
    }
    for (const Allocation* allocation : lifetimes.dying[i]) {
      const MemoryPlan::Slot& slot = plan.slots[allocation];
      if (slot.lender != nullptr) continue;
      space.give_back(slot.offset, footprint(allocation));
      live -= footprint(allocation);
    }
  }
  plan.bytes = space.size();
  return plan;
}

}  // namespace weft::detail
