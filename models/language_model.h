#pragma once

#include "weft/nn/experts.h"
#include "weft/nn/layers.h"
#include "weft/tp/parallelize.h"
#include "weft/train/batch.h"

namespace weft {

/// Where a model can be divided, as patterns of paths. `parallelize` applies it.
struct ModelPlan {
  std::string
      embedding;       ///< The table of tokens. FSDP gathers it and the head apart from the rest, unless they are tied.
  std::string blocks;  ///< Each is a unit of FSDP and of recompute, and a pipeline's stage may begin at it.
  ParallelPlan tensor_parallel;
  ParallelPlan context_parallel = {};  ///< By default, ContextParallel for the `embedding`.
};

/// A weight that tokens are multiplied by.
struct WeightUse {
  Parameter weight;
  int64_t used = 0;  ///< How many of its elements one token meets: all of them, or those of its own experts.
};

/// A model that predicts the next token. The model of every family is one. It has no memory until it is materialized.
class LanguageModel : public Layer<LanguageModel> {
 public:
  /// From i32 tokens [batch, seq] to what `lm_head` takes, [batch * seq, width]. With `positions` of the same shape, a
  /// row holds several documents, and each gives what it would give alone. Given the `targets`, mixtures of experts add
  /// their balancing loss, and skip the documents that have no target, whose results then mean nothing.
  DTensor forward(const DTensor& tokens, const DTensor& positions = {}, const DTensor& targets = {}) const;

  /// The cross entropy of the batch's targets. Packed documents are a batch that has "positions".
  virtual Loss loss(const Batch& batch) const;
  Loss loss(const DTensor& tokens, const DTensor& targets) const { return loss(Batch{tokens, targets}); }

  virtual ModelPlan plan(const MeshShape& mesh) const = 0;

  int64_t parameter_count() const;
  /// Those of the linear layers and of the experts.
  std::vector<WeightUse> weight_uses();
  /// Without the experts that a token doesn't go to.
  int64_t active_parameter_count();
  /// Those of the matrix products, forward and backward. Causal attention counts as half, and only a token's own
  /// experts count.
  double flops_per_token(int64_t seq);

  Linear lm_head;  ///< The derived class registers it, after its other modules.

 protected:
  struct Sizes {
    int64_t vocabulary = 0;
    int64_t width = 0;
    int64_t query_features = 0;  ///< Summed over the layers.
  };

  LanguageModel(const Sizes& sizes, float init_deviation);

 private:
  /// `forward`, once its arguments have been checked.
  virtual DTensor hidden_states(const DTensor& tokens, const TokenRows& rows) const = 0;

  int64_t query_features_;
};

}  // namespace weft
