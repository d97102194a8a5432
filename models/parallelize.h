#pragma once

#include "weft/models/language_model.h"
#include "weft/nn/recompute.h"
#include "weft/pipeline/split.h"

namespace weft {

struct ParallelizeOptions {
  Recompute recompute = Recompute::none;
  bool reshard_after_forward = true;
  PipelineSchedule schedule = PipelineSchedule::one_forward_one_backward;
  std::vector<std::string> cuts;  ///< As in PipelineOptions; by default the blocks are split by cost.
};

/// Spreads a model by its plan over those of the axes "pp" (pipeline), "replicate" (DDP), "dp" (FSDP), "ep" (experts),
/// "cp" (context) and "tp" that `mesh` has. FSDP shards over "ep" and "cp" too.
void parallelize_model(LanguageModel& model, const DeviceMesh& mesh, const ParallelizeOptions& options = {});

/// The slice of `mesh` that a batch is sharded over: its axes "replicate", "dp" and "ep", where it has them.
DeviceMesh data_mesh(const DeviceMesh& mesh);

}  // namespace weft
