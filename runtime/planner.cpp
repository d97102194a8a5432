#include "weft/runtime/planner.h"

#include <algorithm>

#include "weft/runtime/address_space.h"
#include "weft/runtime/device.h"

namespace weft::detail {
namespace {

size_t footprint(const Allocation* allocation) { return Device::footprint(allocation->bytes); }

}  // namespace

MemoryPlan plan_memory(const Program& program) {
  MemoryPlan plan;
  std::vector<std::vector<const Allocation*>> born(program.size()), dying(program.size());
  for (size_t i = 0; i < program.size(); ++i) {
    for (const Use& use : program[i].uses) {
      if (!use.allocation || !use.allocation->in_arena()) continue;
      const auto [slot, is_new] = plan.slots.try_emplace(use.allocation.get());
      slot->second.last_use = i;
      if (is_new) born[i].push_back(slot->first);
    }
  }

  AddressSpace space;
  size_t live = 0;
  for (size_t i = 0; i < program.size(); ++i) {
    for (const Allocation* allocation : born[i]) {
      MemoryPlan::Slot& slot = plan.slots[allocation];
      slot.offset = space.take(footprint(allocation));
      dying[slot.last_use].push_back(allocation);
      plan.live_bytes = std::max(plan.live_bytes, live += footprint(allocation));
    }
    for (const Allocation* allocation : dying[i]) {
      space.give_back(plan.slots[allocation].offset, footprint(allocation));
      live -= footprint(allocation);
    }
  }
  plan.bytes = space.size();
  return plan;
}

}  // namespace weft::detail
