#pragma once

#include "tests/parallel/llama_run.h"
#include "weft/analysis/workload.h"

namespace weft::testing {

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
