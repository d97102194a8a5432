#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "weft/dtensor/ops/loss.h"

// Auxiliary losses and metrics. Any module may add them during a forward pass, in any stage of a pipeline, and so may
// the loss function. Each is a sum and a count, which a Trainer adds up over ranks and micro-batches before it divides.
// Where one tensor is given, it stands for the mean of its elements. One with no dimensions, such as a penalty on the
// weights, is averaged over the micro-batches by their numbers of samples.

namespace weft {

/// Adds `weight` times the term's mean to what the step minimises. StepResult::metrics has that mean under `name`,
/// without the weight, and summed over the calls that use the name.
void add_loss(const std::string& name, const Loss& term, float weight = 1);
void add_loss(const std::string& name, const DTensor& values, float weight = 1);

/// Reports a mean in StepResult::metrics, with no effect on the gradient. Calls that use one name are pooled.
void add_metric(const std::string& name, const Loss& ratio);
void add_metric(const std::string& name, const DTensor& values);

struct LossTerm {
  std::string name;
  Loss value;
  std::optional<float> weight;  ///< A metric has none.
};

/// Collects what is added while it lives. A Trainer makes its own, and a training loop of your own needs one for each
/// forward pass. An inner one hides the terms of a frozen model, say, from an outer one.
class LossTerms {
 public:
  /// `on_add` sees each term as it is added.
  explicit LossTerms(const DeviceMesh& mesh, int64_t samples = 1, std::function<void(const LossTerm&)> on_add = {});
  LossTerms(const LossTerms&) = delete;
  LossTerms& operator=(const LossTerms&) = delete;
  ~LossTerms() { recorder_.set_loss_terms(outer_); }

  void add(LossTerm term);
  const std::vector<LossTerm>& all() const { return terms_; }
  /// In the forward pass.
  int64_t samples() const { return samples_; }
  /// The mean of `loss`, plus each auxiliary loss's weighted mean: the scalar to call `backward` on.
  DTensor objective(const Loss& loss) const;

 private:
  detail::Recorder& recorder_;
  LossTerms* outer_;
  int64_t samples_;
  std::function<void(const LossTerm&)> on_add_;
  std::vector<LossTerm> terms_;
};

namespace detail {
/// Throws unless `ratio`, which errors call `what`, is two scalars, and its count needs no gradient.
void check_ratio(const Loss& ratio, const std::string& what, bool is_differentiated = true);
/// A mean of nothing is zero, and has no gradient.
DTensor divide_or_zero(const DTensor& numerator, const DTensor& count);
}  // namespace detail

}  // namespace weft
