#pragma once

#include "weft/analysis/hardware.h"
#include "weft/analysis/plan.h"

namespace weft {

/// The seconds of one step, as a mean over the stages of a pipeline.
struct Estimate {
  double compute = 0;
  double communication = 0;  ///< What compute doesn't hide.
  double bubble = 0;         ///< Waiting for other stages.

  double seconds() const { return compute + communication + bubble; }
};

/// Plays through the programs of rank 0 and its pipeline. A kernel takes as long as its FLOPs or its bytes need, and a
/// collective as long as a ring needs on its slowest link: beside the kernels on a GPU, and in turn with them on a CPU.
/// Collectives within a host and between hosts may run at the same time. An all-to-all is no ring: each rank sends
/// straight to the others. Experts are taken to get equal shares of the tokens.
Estimate estimate_step(const Plan& plan, const Hardware& hardware);

/// What a step achieves, which turns its seconds into rates.
struct StepWork {
  int64_t tokens = 0;
  /// How long the model's own FLOPs, without any recompute, would take all the devices at their peak. 0 if unknown.
  double seconds_at_peak = 0;
  double tokens_in_run = 0;  ///< 0 if unknown.

  double tokens_per_second(double seconds) const { return static_cast<double>(tokens) / seconds; }
  /// Model FLOPs utilisation, from 0 to 1.
  double mfu(double seconds) const { return seconds_at_peak / seconds; }
  double seconds_of_run(double seconds) const { return tokens_in_run / tokens_per_second(seconds); }
};

namespace detail {

/// The time that one rank's recorded programs take if it never waits for another stage.
double busy_seconds(const MeshShape& mesh, const RankPlan& rank, const Hardware& hardware);

}  // namespace detail

/// The share of a step that a pipeline's stages spend waiting for each other, if only matrix products take time.
double bubble_share(const Plan& plan);

}  // namespace weft
