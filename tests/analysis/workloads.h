#pragma once

#include "tests/parallel/llama_run.h"
#include "tests/support/devices.h"
#include "weft/analysis/plan.h"

namespace weft::testing {

inline PlanOptions plan_options(const Backend& backend) {
  return {{.device = backend.device, .fuses = backend.linear == LinearKernels::custom}};
}

inline Workload workload_of(const LlamaRun& run) {
  return [run](const DeviceMesh& mesh, const StepFunction& step) {
    LlamaRank rank(run, mesh);
    step(rank.trainer, rank.batch(0));
  };
}

/// With a batch of zeros, which each rank makes only its own part of.
inline Workload blank_workload_of(const LlamaRun& run) {
  return [run](const DeviceMesh& mesh, const StepFunction& step) {
    LlamaRank rank(run, mesh);
    step(rank.trainer, zero_batch(data_mesh(mesh), run.batch, run.seq));
  };
}

}  // namespace weft::testing
