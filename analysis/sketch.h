#pragma once

#include <array>
#include <vector>

#include "weft/runtime/device.h"
#include "weft/runtime/shape.h"
#include "weft/runtime/view.h"

namespace weft::detail {

/// The global index of the first element of a local row, in the part `ranges` of a tensor of `shape`.
int64_t first_index(int64_t row, const Shape& shape, const std::vector<Range>& ranges);

/// A tensor of any size in a few numbers: each element goes, with a sign, into one of the sums, both chosen by a hash
/// of its global index. So the sketches of shards and of partial values add up to that of the whole, and the distance
/// between two sketches is that between their tensors, give or take a tenth.
struct CountSketch {
  std::array<double, 64> sums{};
  double squares = 0;  ///< Of the elements that were added.

  /// Reads `view`, which holds the indices `ranges` of a tensor of `shape`.
  static CountSketch of(Device& device, const View& view, const Shape& shape, const std::vector<Range>& ranges);

  void add(uint64_t index, double value);
  CountSketch& operator+=(const CountSketch& other);
  double distance_to(const CountSketch& other) const;
};

}  // namespace weft::detail
