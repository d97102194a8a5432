#pragma once

#include <vector>

#include "weft/dtensor/op.h"

namespace weft::detail {

/// Every way in which one rank's step cuts a dimension over the mesh. Ranks whose pieces are of the same sizes under
/// all of them record programs that differ only in offsets.
class Cuts final : public OpObserver {
 public:
  void add(const Layout& layout, const Shape& shape);
  void observe(const OpCall& op, std::vector<Edge>& inputs) override;

  /// For each rank, the lowest one with the same shard shapes.
  std::vector<int> first_alike(const MeshShape& mesh) const;

 private:
  std::vector<std::pair<int64_t, std::vector<Split>>> cuts_;  ///< Each is an extent and its splits.
};

}  // namespace weft::detail
