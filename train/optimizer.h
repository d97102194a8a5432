#pragma once

#include <cmath>
#include <functional>
#include <optional>
#include <vector>

#include "weft/train/fused_rules.h"
#include "weft/train/muon.h"
#include "weft/train/update_rule.h"

namespace weft {

/// Settings for the parameters whose names match a pattern, such as "**.bias". The first group that matches applies.
struct ParameterGroup {
  std::string pattern;
  double lr_scale = 1;
  /// By default, the rule's for tensors of two or more dimensions and 0 for the rest.
  std::optional<double> weight_decay;
  /// By default, the optimizer's. Its learning rate starts at its own `lr`, and changes in proportion to the
  /// optimizer's.
  std::optional<UpdateRule> rule;
  /// If given, only those of the pattern's parameters match for which it returns true.
  std::function<bool(const std::string& name, const Shape& shape)> filter;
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

  /// The rules' state, as "exp_avg/<parameter>" and so on, and their counters. Writing to them restores them.
  StateDict state_dict() const;
  /// The slabs that hold this rank's shards of the rules' state.
  std::vector<Named<Tensor>> moments() const;
  /// Of the last step, for all rules together: see GroupUpdate::set_roles.
  const std::vector<uint64_t>& roles() const { return roles_; }

 private:
  struct Group : detail::RuleState {
    UpdateRule rule;
    std::string suffix;  ///< Of its counter's name: nothing for the optimizer's own rule, or else "/<pattern>".
  };
  enum Scalar { kGradNorm, kGradScale, kLearningRate, kScalars };

  Tensor scalar(Scalar index) const { return scalars_.slice({index, index + 1}); }
  void allocate_state(Group& group) const;
  void emit_clipping(const DTensor& count) const;

  DeviceMesh mesh_;
  double clip_;
  std::vector<Group> groups_;  ///< One for each rule that has parameters.
  Tensor scalars_;
  std::vector<uint64_t> roles_;
};

namespace detail {

const UpdateRule& rule_for(const Named<Parameter>& parameter, const UpdateRule& rule, const OptimizerOptions& options);

}  // namespace detail

}  // namespace weft
