#pragma once

#include "weft/analysis/hardware.h"
#include "weft/analysis/plan.h"

namespace weft {

/// The seconds of one step, as a mean over the stages of a pipeline.
struct Estimate {
  double compute = 0;
  double communication = 0;  ///< What compute doesn't hide.
  double bubble = 0;         ///< Waiting for other stages.
  double busiest_stage = 0;  ///< The compute and communication of the stage that has most.

  double seconds() const { return compute + communication + bubble; }
};

/// Plays through the programs of rank 0 and its pipeline. A kernel takes as long as its FLOPs or its bytes need, and a
/// collective as long as a ring needs on its slowest link: beside the kernels on a GPU, and in turn with them on a CPU.
/// Collectives within a host and between hosts may run at the same time.
Estimate estimate_step(const Plan& plan, const Hardware& hardware);

/// The share of a step that a pipeline's stages spend waiting for each other, if only matrix products take time.
double bubble_share(const Plan& plan);

}  // namespace weft
