#pragma once

#include <string>
#include <vector>

#include "weft/analysis/rank_plan.h"

namespace weft {

struct PlanOptions {
  Platform platform;
  /// Otherwise one rank stands for all with the same shard shapes, which misses code that branches on the rank.
  bool every_rank = false;
  /// Otherwise a long pipeline is recorded for its first and last few micro-batches, and the rest are worked out.
  bool every_micro_batch = false;
};

/// A training step on every rank of a mesh.
struct Plan {
  MeshShape mesh;
  DeviceKind device = DeviceKind::cpu;
  std::vector<RankPlan> recorded;    ///< In order of rank, from rank 0.
  std::vector<size_t> recording_of;  ///< For each rank, the index of the recording that stands for it.
  /// Empty if all ranks' collectives match, and their sends and receives pair up and can't deadlock.
  std::string problem;

  const RankPlan& operator[](int rank) const { return recorded[recording_of.at(rank)]; }
  /// The rank that allocates the most.
  const RankPlan& largest() const;
  /// Over all ranks.
  double flops() const;
  /// The stages of the pipeline that `rank` belongs to, in order; without a pipeline, that rank alone.
  std::vector<int> stage_ranks(int rank = 0) const;
  /// The plans of those ranks.
  std::vector<const RankPlan*> stages(int rank = 0) const;
};

/// Records `workload` for a mesh of any size on this thread, without allocating or running anything. The workload's
/// tensors all read as zeros and have no addresses, so it should not load weights.
Plan plan_step(const MeshShape& mesh, const Workload& workload, const PlanOptions& options = {});

}  // namespace weft
