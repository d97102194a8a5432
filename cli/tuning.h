#pragma once

#include <optional>
#include <set>
#include <string>

#include "weft/cli/train_options.h"
#include "weft/models/adapter.h"
#include "weft/models/hugging_face.h"
#include "weft/train/checkpoint/checkpoint.h"

// Runs that train less than the whole model: --lora, --adapter and --freeze.

namespace weft::cli {

/// What a run trains. With neither an adapter nor frozen weights, that is everything.
struct Tuning {
  bool is_partial() const { return adapter || !frozen.empty(); }

  /// Adds the adapter to a model that `config` has built, or freezes its weights.
  void apply(LanguageModel& model, const ModelConfig& config) const;

  /// Adds to the attributes that say which run a checkpoint is of.
  void add_attributes(StringMap& attributes) const;

  std::optional<AdapterConfig> adapter;
  std::string adapter_fingerprint;  ///< Of the weights that the adapter began with, or "fresh".
  std::set<std::string> frozen;     ///< The parameters that --freeze matches.
  /// The Hugging Face folder that has the frozen weights, so that checkpoints need not. It is empty if they came from
  /// anywhere else: fresh weights are in no file, and another run's checkpoint may be pruned.
  std::string base;

  int64_t trained_parameters = 0;
  int64_t frozen_parameters = 0;
  /// What this adds to the whole model's FLOPs for each token. A frozen matrix needs no gradient, so it is negative.
  double extra_flops_per_token = 0;
  std::vector<std::string> notices;  ///< For the banner.
};

/// The adapter and the base that a checkpoint records.
Tuning tuning_in(const Checkpoint& checkpoint);

/// Fills in its counts of parameters and FLOPs.
void count_work(Tuning& tuning, const ModelConfig& config);

/// The weights in `folder`, which must be those that the checkpoint was trained on top of.
TensorStore open_base(const Checkpoint& checkpoint, const std::string& folder, const ModelConfig& config);

/// Tells one model's weights from another's. An adapter among them doesn't count.
std::string fingerprint_of(const TensorStore& weights, const ModelConfig& config);

/// Works out what a run trains. `checkpoint` is the one that `source` came from, if any. Afterwards `source.weights`
/// has every weight that the run starts from, an adapter's too, or if the run resumes at least the frozen ones.
Tuning open_tuning(const TrainOptions& options, const std::optional<Checkpoint>& checkpoint, ModelSource& source);

/// Fine-tuning is more often short of memory than of time. So by default a run with adapters or on examples recomputes
/// what is cheap, and one with adapters also takes few tokens at a time.
void apply_fine_tuning_defaults(TrainOptions& options, bool has_adapter, bool has_examples);

}  // namespace weft::cli
