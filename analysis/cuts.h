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
  void observe_heads(int64_t columns, const std::vector<Split>& splits, int64_t group) override;

  /// For each rank, the lowest one with the same shard shapes.
  std::vector<int> first_alike(const MeshShape& mesh) const;

 private:
  struct Cut {
    bool operator==(const Cut&) const = default;

    int64_t extent = 0;
    std::vector<Split> splits;
    int64_t group = 1;  ///< Pieces are alike only if they also touch equally many groups of this size.
  };

  void add(const Cut& cut);

  std::vector<Cut> cuts_;
};

}  // namespace weft::detail
