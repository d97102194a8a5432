#pragma once

#include <map>
#include <vector>

#include "weft/dtensor/op.h"

// Rounding can tip a near tie in `topk` either way. A token then goes to another expert on the mesh than on one device,
// and all that follows differs though both are right. So one device settles near ties as the mesh did.

namespace weft::detail {

/// Whether the op returns the indices of the best elements in each row of its input.
bool is_choice(const OpCall& op);

/// The indices that a step's ops chose. A key stands for one call of an op, on any mesh.
class Choices {
 public:
  /// `indices` holds the part `ranges` of a tensor of `shape`, in whole rows.
  void add(Device& device, size_t key, const View& indices, const Shape& shape, const std::vector<Range>& ranges);
  /// Returns those of all the ranks, on rank 0.
  Choices gathered(const DeviceMesh& mesh) const;

  /// Puts these choices in the place of the whole tensor `indices`, in each row where they are as good: their `scores`
  /// are no further from those of its own than `tolerance` times the range of the row.
  void settle_ties(Device& device, size_t key, const View& scores, const View& indices, double tolerance) const;

 private:
  /// By key, and then by global index. What this rank didn't see is -1.
  std::map<size_t, std::vector<int32_t>> indices_;
};

}  // namespace weft::detail
