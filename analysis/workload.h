#pragma once

#include <functional>

#include "weft/train/trainer.h"

namespace weft {

using StepFunction = std::function<void(Trainer&, const Batch&)>;

/// One rank's training program up to its first step. It builds the model, applies the parallel plan, makes a Trainer
/// and a batch, and calls `step` with those once, in place of Trainer::step. Several threads may call it at once.
using Workload = std::function<void(const DeviceMesh& mesh, const StepFunction& step)>;

namespace detail {

/// Calls `workload`, and throws unless that calls `step` exactly once.
void run_workload(const Workload& workload, const DeviceMesh& mesh, const StepFunction& step);

}  // namespace detail

}  // namespace weft
