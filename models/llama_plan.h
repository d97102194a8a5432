#pragma once

#include "weft/models/llama.h"
#include "weft/nn/recompute.h"

namespace weft {

struct LlamaPlanOptions {
  Recompute recompute = Recompute::none;
  bool reshard_after_forward = true;
};

/// Spreads a Llama over those of the axes "replicate" (DDP), "dp" (FSDP) and "tp" that `mesh` has.
void parallelize_llama(Llama& model, const DeviceMesh& mesh, const LlamaPlanOptions& options = {});

/// The slice of `mesh` that a batch is sharded over: its axes "replicate" and "dp", where it has them.
DeviceMesh data_mesh(const DeviceMesh& mesh);

}  // namespace weft
