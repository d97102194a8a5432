#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "weft/nn/module.h"

// A style says where weights and activations lie, and the ops' sharding rules supply the collectives. On a Linear, the
// two styles that shard weights also install the layers of tp/linear.h.

namespace weft {

/// Shards a Linear's output features, or an Embedding's width. A head sharded so gives a vocabulary-parallel loss.
struct ColwiseParallel {
  int64_t grain = 0;                ///< The head size, for a projection into attention.
  std::optional<Placement> output;  ///< By default it stays sharded on its features.
};

/// Shards a Linear's input features, or an Embedding's vocabulary, and sums the partial outputs.
struct RowwiseParallel {
  int64_t grain = 0;               ///< The head size, for the projection out of attention.
  Placement output = Replicate{};  ///< Shard{0} for sequence parallelism.
};

/// Runs a module, such as a norm, on this rank's share of the tokens, with whole parameters.
struct SequenceParallel {
  int dim = 0;
};

using ParallelStyle = std::variant<ColwiseParallel, RowwiseParallel, SequenceParallel>;

/// Patterns of paths below a module, as in "layers.*.mlp.up_proj", and a style for each.
using ParallelPlan = std::vector<std::pair<std::string, ParallelStyle>>;

/// Applies `plan` over the 1-D `mesh`. Call it before fully_shard and materialize. Each pattern must match a module.
void parallelize_module(Module& module, const DeviceMesh& mesh, const ParallelPlan& plan);

}  // namespace weft
