#include "weft/runtime/planner.h"

#include <algorithm>
#include <map>
#include <set>

#include "weft/runtime/device.h"

namespace weft::detail {
namespace {

/// Best-fit allocation of offsets in an address space that grows when nothing fits.
class AddressSpace {
 public:
  size_t size() const { return size_; }

  size_t take(size_t bytes) {
    if (const auto fit = by_size_.lower_bound({bytes, 0}); fit != by_size_.end()) {
      const auto [gap_bytes, offset] = *fit;
      remove_gap(offset);
      if (gap_bytes > bytes) add_gap(offset + bytes, gap_bytes - bytes);
      return offset;
    }
    const size_t offset = absorb_gap_ending_at(size_);
    size_ = offset + bytes;
    return offset;
  }

  void give_back(size_t offset, size_t bytes) {
    size_t end = offset + bytes;
    if (by_offset_.contains(end)) end += remove_gap(end);
    offset = absorb_gap_ending_at(offset);
    add_gap(offset, end - offset);
  }

 private:
  void add_gap(size_t offset, size_t bytes) {
    by_offset_.emplace(offset, bytes);
    by_size_.emplace(bytes, offset);
  }

  size_t remove_gap(size_t offset) {
    const size_t bytes = by_offset_.extract(offset).mapped();
    by_size_.erase({bytes, offset});
    return bytes;
  }

  /// Removes the gap that ends at `end`, if there is one, and returns where it began.
  size_t absorb_gap_ending_at(size_t end) {
    const auto after = by_offset_.lower_bound(end);
    if (after == by_offset_.begin()) return end;
    const auto [offset, bytes] = *std::prev(after);
    return offset + bytes == end ? end - remove_gap(offset) : end;
  }

  std::map<size_t, size_t> by_offset_;
  std::set<std::pair<size_t, size_t>> by_size_;
  size_t size_ = 0;
};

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
