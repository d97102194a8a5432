#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "weft/nn/module.h"

// A style says where weights and activations lie, and the ops' sharding rules supply the collectives. On a Linear, the
// two styles that shard weights also install the layers of tp/linear.h.

namespace weft {

/// Prepares one module to run over a 1-D mesh. It may split parameters with Parameter::shard, redistribute inputs and
/// outputs in a hook, and replace a Linear's product. Any function or object with this call is a style.
using ParallelStyle = std::function<void(Module& module, const DeviceMesh& mesh)>;

/// Shards a Linear's output features, or an Embedding's width. A head sharded so gives a vocabulary-parallel loss.
struct ColwiseParallel {
  void operator()(Module& module, const DeviceMesh& mesh) const;

  int64_t grain = 0;                ///< The head size, for a projection into attention.
  std::optional<Placement> output;  ///< By default it stays sharded on its features.
};

/// Shards a Linear's input features, or an Embedding's vocabulary, and sums the partial outputs.
struct RowwiseParallel {
  void operator()(Module& module, const DeviceMesh& mesh) const;

  int64_t grain = 0;               ///< The head size, for the projection out of attention.
  Placement output = Replicate{};  ///< Shard{0} for sequence parallelism.
};

/// Runs a module, such as a norm, on this rank's share of the tokens, with whole parameters.
struct SequenceParallel {
  void operator()(Module& module, const DeviceMesh& mesh) const;

  int dim = 0;
};

/// Context parallelism. Give it to each module at which tokens enter a model, such as its Embedding, after any styles
/// of tensor parallelism. It splits the module's input by token: ids as [tokens], or features as [tokens, features].
/// All that follows keeps that split, and `attention` trades it for a split of the heads and back. Gradients are then
/// partial over `mesh`, as over a data-parallel axis, so fully_shard may use it too.
struct ContextParallel {
  void operator()(Module& module, const DeviceMesh& mesh) const;
};

/// Deals out whole experts, in each Experts at or below the module. For the rest of the model, the mesh is usually one
/// more axis of data parallelism.
struct ExpertParallel {
  void operator()(Module& module, const DeviceMesh& mesh) const;
};

/// Shards the width of every expert, as ColwiseParallel and RowwiseParallel do for a dense MLP.
struct ExpertTensorParallel {
  void operator()(Module& module, const DeviceMesh& mesh) const;
};

/// Patterns of paths below a module, as in "layers.*.mlp.up_proj", and a style for each.
using ParallelPlan = std::vector<std::pair<std::string, ParallelStyle>>;

/// Applies `plan` over the 1-D `mesh`. Call it before fully_shard and materialize. Each pattern must match a module.
void parallelize_module(Module& module, const DeviceMesh& mesh, const ParallelPlan& plan);

}  // namespace weft
