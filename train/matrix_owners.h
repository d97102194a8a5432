#pragma once

#include <functional>
#include <vector>

#include "weft/dtensor/layout.h"
#include "weft/runtime/tensor.h"

// Work on whole matrices that are stored in shards. Each matrix goes to one owner among the ranks that hold it, is
// transformed there, and comes back to all of them.

namespace weft::detail {

/// The rows of one or more tensors, one after another.
struct ShardedMatrix {
  struct Part {
    size_t id = 0;  ///< For the caller.
    Shape shape;
    Layout layout;
  };

  Shape shape() const;

  std::vector<Part> parts;
  double cost = 0;  ///< Of transforming it.
};

/// The matrices that travel together: for each owner, their indices. The busiest owner comes first.
using OwnersRound = std::vector<std::vector<size_t>>;

/// Deals the matrices out to `ranks` owners, so that those of a round take about equally long. In one round an owner
/// has no more than `room` elements, or else a single matrix.
std::vector<OwnersRound> assign_owners(const std::vector<ShardedMatrix>& matrices, int ranks, int64_t room);

/// What is done with the matrices. Parts are known by their ids, and those with an empty shard here are left out.
struct MatrixWork {
  /// Fills this rank's shard of a part. The shard is null if another replica's copy is the one that travels.
  std::function<void(size_t id, const Tensor& shard)> give;
  /// On the owner. It may overwrite its argument.
  std::function<Tensor(const Tensor& whole)> transform;
  /// Receives this rank's shard of the result.
  std::function<void(size_t id, const Tensor& shard)> take;
};

/// The ranks that hold some matrices: a grid of the axes that shard them by the axes that replicate them.
class MatrixOwners {
 public:
  /// All the ranks of the whole `mesh` call this at once, since it may make communicators.
  MatrixOwners(const DeviceMesh& mesh, AxisSet sharding, AxisSet replicating);

  /// Emits the work, in rounds, so that its memory is a few times that of the largest matrix. A round takes two
  /// all-to-alls among the shards, and all-gathers among the replicas. Returns the roles of the mesh's ranks: numbers
  /// that are equal for ranks that were given the same work.
  ///
  /// An owner has room for two of the largest matrix in a round, and for no fewer than `least_room` elements.
  std::vector<uint64_t> emit(const std::vector<ShardedMatrix>& matrices, DType dtype, const MatrixWork& work,
                             int64_t least_room = 1 << 22) const;

 private:
  DeviceMesh shards_, replicas_;
};

}  // namespace weft::detail
