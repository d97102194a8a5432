#pragma once

#include "weft/nn/balance.h"
#include "weft/nn/layers.h"

namespace weft {

/// SwiGLU MLPs of one shape, with their weights stacked. It is the half of a MixtureOfExperts that a router of your own
/// can use too.
class Experts : public Layer<Experts> {
 public:
  Experts(int64_t experts, int64_t features, int64_t width, float deviation = 0.02F);
  /// As the op `swiglu_experts`.
  DTensor forward(const DTensor& x, const DTensor& choices, const DTensor& weights) const {
    return swiglu_experts(
        x, choices, weights,
        {gate_proj.gemm_value(), up_proj.gemm_value(), down_proj.gemm_value(), gate_proj.gemm_dtype()});
  }

  Parameter gate_proj;  ///< [experts, width, features]
  Parameter up_proj;    ///< [experts, width, features]
  Parameter down_proj;  ///< [experts, features, width]
};

struct ExpertOptions {
  int64_t experts = 0;
  int64_t top_k = 0;      ///< How many of them each token goes to.
  bool normalize = true;  ///< Whether the chosen probabilities are scaled to add up to 1.
  float balance_weight = 0;
  int64_t layers = 1;       ///< The balancing loss is the mean over this many layers.
  float deviation = 0.02F;  ///< Of fresh weights.
  /// Whether a document with no target, as padding is, goes to no expert. Its result is then zero.
  bool skip_padding = false;
};

/// A linear router, a softmax in f32, and the weighted sum of each token's likeliest experts.
class MixtureOfExperts : public Layer<MixtureOfExperts> {
 public:
  static constexpr const char* kBalance = "balance_loss";
  static constexpr const char* kImbalance = "expert_imbalance";

  MixtureOfExperts(int64_t features, int64_t width, const ExpertOptions& options);
  /// x is [..., features]. Given the rows' targets, it adds the two ratios of a Balance to the step: the loss as
  /// "balance_loss", times `balance_weight`, and the metric "expert_imbalance".
  DTensor forward(const DTensor& x, const TokenRows& rows = {}) const;

  const ExpertOptions options;
  Linear gate;  ///< The router.
  Experts experts;
};

/// The Experts at or below a module.
std::vector<Experts*> experts_in(Module& module);

}  // namespace weft
