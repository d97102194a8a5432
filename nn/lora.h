#pragma once

#include <optional>
#include <string>
#include <vector>

#include "weft/nn/module.h"

namespace weft {

struct LoraOptions {
  /// What B A is multiplied by: alpha / rank, or alpha / √rank if it is rank-stabilised.
  double scale() const;
  double alpha_or_default() const { return alpha.value_or(2.0 * static_cast<double>(rank)); }

  int64_t rank = 16;
  std::optional<double> alpha;
  bool rank_stabilized = false;  ///< PEFT's `use_rslora`.
};

/// Freezes the model's weights, and gives an adapter to each Linear whose path fits one of the `targets`. The model
/// computes what it did until the adapters have trained. Each pattern must match a Linear.
///
/// Call it before fully_shard, replicate, split_stages and materialize. It may come before or after
/// parallelize_module, and a second call can give other layers another rank.
void add_lora(Module& model, const std::vector<std::string>& targets, const LoraOptions& options = {});

/// The adapters' part of model.state_dict(), with names such as "mlp.up_proj.lora_A".
StateDict adapter_state(const Module& model);
/// The rest of it, which a base model's files hold.
StateDict base_state(const Module& model);
/// `state` without the model's frozen weights. Of a Trainer's state, this is all that a checkpoint needs.
StateDict without_frozen(const Module& model, StateDict state);

}  // namespace weft
