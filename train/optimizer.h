#pragma once

#include <cmath>
#include <optional>
#include <variant>
#include <vector>

#include "weft/nn/module.h"

namespace weft {

/// In both, weight decay applies to tensors of two or more dimensions unless a ParameterGroup says otherwise.
struct AdamW {
  double lr = 3e-4;
  double beta1 = 0.9;
  double beta2 = 0.95;
  double epsilon = 1e-8;
  double weight_decay = 0.1;
};

struct Sgd {
  double lr = 1e-2;
  double momentum = 0;
  double weight_decay = 0;  ///< Added to the gradient.
};

using UpdateRule = std::variant<AdamW, Sgd>;

/// The f32 tensors that `rule` keeps for each parameter. Throws if its settings are out of range.
std::vector<std::string> moment_names(const UpdateRule& rule);

/// Settings for the parameters whose names match a pattern, such as "**.bias". The first group that matches applies.
struct ParameterGroup {
  std::string pattern;
  double lr_scale = 1;
  std::optional<double> weight_decay;
};

struct OptimizerOptions {
  double clip = 1;  ///< The largest global norm of the gradient; INFINITY for no clipping.
  std::vector<ParameterGroup> groups;
};

/// Every setting, a line each.
std::string to_string(const UpdateRule& rule, const OptimizerOptions& options);

/// Clips gradients and updates a materialized model. Its scalars live on the device, so a step can be recorded.
class Optimizer {
 public:
  /// What the last step saw.
  struct Report {
    float grad_norm = 0;  ///< Before clipping.
    bool updated = false;
  };

  Optimizer(const Module& model, const UpdateRule& rule, const OptimizerOptions& options = {});

  void set_learning_rate(double lr);

  /// Divides the gradients by `count` (a scalar; by default 1), clips them, updates the parameters that have one, and
  /// clears them. Nothing changes if the count is zero or the norm is not finite.
  void step(const DTensor& count = {});
  /// Waits for the device.
  Report report() const;
  /// On the device: what the last step multiplied the gradients by, which is zero if it changed nothing.
  Tensor gradient_scale() const { return scalar(kGradScale); }

  /// The moments, as "exp_avg/<parameter>" and so on, and "bias_corrections". Writing to them restores them.
  StateDict state_dict() const;
  /// The slabs that hold this rank's shards of the moments.
  const std::vector<Named<Tensor>>& moments() const { return moments_; }

 private:
  struct Entry {
    std::string name;
    Parameter parameter;
    int64_t offset = 0;  ///< In each slab of moments.
    float lr_scale = 1;
    float weight_decay = 0;
  };
  /// Neighbouring entries that one kernel can take.
  struct Run {
    const Entry* first;
    Range span;
  };
  enum Scalar { kGradNorm, kGradScale, kLearningRate, kCorrection1, kCorrection2, kZero, kScalars };

  template <class Key>
  std::vector<Run> runs_by(Key key) const;
  Tensor scalar(Scalar index) const { return scalars_.slice({index, index + 1}); }
  void emit_clipping(const DTensor& count) const;
  void emit_update(const Run& run) const;

  DeviceMesh mesh_;
  UpdateRule rule_;
  double clip_;
  std::vector<Entry> entries_;
  std::vector<Named<Tensor>> moments_;
  Tensor scalars_;
};

}  // namespace weft
