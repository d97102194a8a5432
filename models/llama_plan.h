#pragma once

#include "weft/models/llama.h"
#include "weft/models/parallelize.h"

namespace weft {

using LlamaPlanOptions = ParallelizeOptions;

inline void parallelize_llama(Llama& model, const DeviceMesh& mesh, const LlamaPlanOptions& options = {}) {
  parallelize_model(model, mesh, options);
}

namespace detail {

/// The plan of any model whose modules have a Llama's names.
ModelPlan llama_plan(const LlamaConfig& config, const MeshShape& mesh);

}  // namespace detail

}  // namespace weft
