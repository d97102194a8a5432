#pragma once

#include <algorithm>

#include "weft/runtime/program.h"

namespace weft::detail {

/// The bytes of an allocation from an operand's first element to its last.
struct Extent {
  explicit Extent(const Use& use) : begin(use.byte_offset), end(begin) {
    const View& view = use.view;
    if (view.size() > 0) end += ((view.rows - 1) * view.stride + view.cols) * size_of(view.dtype);
  }

  bool empty() const { return begin == end; }
  bool overlaps(const Extent& other) const { return std::max(begin, other.begin) < std::min(end, other.end); }

  size_t begin, end;
};

}  // namespace weft::detail
