#pragma once

#include "weft/nn/module.h"

namespace weft {

struct MaterializeOptions {
  DType dtype = DType::f32;  ///< The compute type. The master weights that train, and gradients, are f32.
  uint64_t seed = 0;
  bool initialize = true;  ///< Otherwise all weights but adapters are zero, to be loaded.
};

/// Gives each parameter that has no memory yet this rank's shard of it, and nothing more. Call it after the parallel
/// plan has been applied. Fresh values depend only on the seed, the parameter's name and the element's global index.
void materialize(const Module& model, const DeviceMesh& mesh, const MaterializeOptions& options = {});

}  // namespace weft
