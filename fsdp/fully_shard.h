#pragma once

#include <optional>

#include "weft/nn/module.h"

namespace weft {

struct FsdpOptions {
  /// Whether the gathered weights are freed after the module's forward and gathered again for its backward.
  /// By default they are, except in the root module, whose backward begins as its forward ends.
  std::optional<bool> reshard_after_forward;
};

/// Shards dimension 0 of each parameter in `module` that no earlier call has taken, and makes those one unit: one
/// all-gather before they are used, and one reduce-scatter of their gradients, both overlapped with other units' work.
/// Call it on the blocks and then on the whole model, after parallelize_module and before materialize.
/// A stack of too few matrices for the ranks, such as 8 experts on 32, is sharded on dimension 1.
///
/// On a 2-D mesh, parameters are replicated over the first axis and sharded over the second (HSDP). To shard over
/// several axes, flatten them, as in mesh.slice({"dp", "cp"}).flatten("dp_cp").
void fully_shard(Module& module, const DeviceMesh& mesh, const FsdpOptions& options = {});

}  // namespace weft
