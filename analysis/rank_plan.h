#pragma once

#include <optional>
#include <string>
#include <vector>

#include "weft/analysis/dry_mesh.h"
#include "weft/analysis/memory.h"
#include "weft/analysis/workload.h"
#include "weft/train/allowances.h"

namespace weft {

namespace detail {
class Cuts;
}  // namespace detail

/// One of a step's programs, and how often the step runs it.
struct PlannedProgram {
  std::string name;
  int64_t repeats = 1;
  std::shared_ptr<const Program> instructions;
};

/// One kind of collective on one group of ranks, over a step.
struct CollectiveTotal {
  uint64_t axes = 0;
  std::string kind;  ///< Such as "all_gather".
  int64_t count = 0;
  double bytes = 0;  ///< As in Communication.
};

/// One rank's step.
struct RankPlan {
  int rank = 0;
  MemoryUse memory;
  Allowances allowances;
  std::vector<PlannedProgram> programs;
  /// A long pipeline's `programs` leave out so many micro-batches. Each of those adds to the step what `programs` have
  /// beyond `shorter_programs`, which are of one micro-batch fewer. All the other figures are of the whole step.
  int64_t micro_batches_left_out = 0;
  std::vector<PlannedProgram> shorter_programs;
  std::vector<uint64_t> roles;  ///< Of all ranks in the update, as this one knows them: see GroupUpdate::set_roles.

  size_t allowance_bytes() const { return allowances.total(); }
  size_t bytes_with_allowances() const { return memory.total() + allowance_bytes(); }
  /// Of matrix products.
  double flops() const;
  /// In the order of the mesh's axes.
  std::vector<CollectiveTotal> collectives() const;
};

/// Records the step of one rank of any mesh, for any kind of device, without allocating or running it. If `cuts` is
/// given, it learns how the step's tensors are sharded.
RankPlan plan_rank(const MeshShape& mesh, int rank, const Workload& workload, Platform platform,
                   detail::Cuts* cuts = nullptr);
/// The same, but it records every micro-batch of a pipeline, however many there are.
RankPlan plan_rank_in_full(const MeshShape& mesh, int rank, const Workload& workload, Platform platform,
                           detail::Cuts* cuts = nullptr);

}  // namespace weft
