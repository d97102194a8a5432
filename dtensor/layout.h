#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "weft/mesh/coordinates.h"
#include "weft/runtime/shape.h"

namespace weft {

/// Each rank along the axis holds one piece of dimension `dim`; pieces may be short or empty.
/// With no grain, they have ceil(extent / ranks) indices until those run out: 9 over 4 is 3, 3, 3, 0. With a grain,
/// such as the size of a head, whole grains are dealt out as evenly as can be: 9 over 4 is 3, 2, 2, 2.
struct Shard {
  int dim = 0;
  int64_t grain = 0;
  bool operator==(const Shard&) const = default;
};

/// Each rank along the axis holds the same values.
struct Replicate {
  bool operator==(const Replicate&) const = default;
};

/// The tensor is the sum of what the ranks along the axis hold.
struct Partial {
  bool operator==(const Partial&) const = default;
};

using Placement = std::variant<Replicate, Shard, Partial>;

/// One dimension's division over one axis of the whole mesh.
struct Split {
  int axis = 0;
  int64_t grain = 0;
  int owner = -1;  ///< If not negative, the rank at this coordinate has the whole, as a pipeline stage has its weights.

  /// Piece `index` of `parts`.
  Range piece(Range whole, int index, int parts) const;
  bool operator==(const Split&) const = default;
};

/// Where a tensor's elements live on the whole mesh. An axis that it doesn't mention is replicated.
struct Layout {
  /// For each dimension, its splits in the order they cut it. FSDP over TP is dimension 0 split by tp, then by dp.
  std::vector<std::vector<Split>> dims;
  AxisSet partial = 0;

  static Layout replicated(size_t ndim) { return {std::vector<std::vector<Split>>(ndim)}; }

  AxisSet sharded() const;
  /// The dimension that `axis` splits, and how.
  std::optional<std::pair<size_t, Split>> split_by(int axis) const;
  Placement placement(int axis) const;

  /// This layout with a placement for each axis of `mesh`, and other axes as they were. New splits cut last.
  Layout with(const DeviceMesh& mesh, const std::vector<Placement>& placements) const;

  /// The indices of dimension `dim` that this rank holds, and those that the rank at `coordinates` does.
  Range local_range(const DeviceMesh& mesh, const Shape& shape, size_t dim) const;
  Range range_at(const MeshShape& mesh, const std::vector<int>& coordinates, const Shape& shape, size_t dim) const;
  Shape local_shape(const DeviceMesh& mesh, const Shape& shape) const;

  bool operator==(const Layout&) const = default;
};

/// "Shard(0) on dp, Partial on tp", with the splits of a dimension in the order they cut it.
std::string to_string(const Layout& layout, const DeviceMesh& mesh);

}  // namespace weft
