#pragma once

#include <cstddef>
#include <iterator>
#include <map>
#include <set>

namespace weft::detail {

/// Best-fit allocation of offsets in an address space that grows when nothing fits.
class AddressSpace {
 public:
  size_t size() const { return size_; }

  /// Whether `take` would find room without growing.
  bool has_gap_for(size_t bytes) const { return !by_size_.empty() && by_size_.rbegin()->first >= bytes; }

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

}  // namespace weft::detail
