#pragma once

#include <concepts>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "weft/nn/module.h"

namespace weft {

/// One parameter's step, as a rule sees it. The tensors are f32, have the parameter's whole shape and are sharded as
/// its master weight is, so ops on them give the same result on every mesh. The rule gives `weight` and its `state`
/// their new values, in any layout.
struct ParameterUpdate {
  /// One of the tensors that the rule's `state_names` lists. Each starts as zeros.
  DTensor& state(std::string_view state_name);

  std::string name;
  DTensor weight;
  DTensor grad;  ///< The mean over the step, clipped.
  DTensor lr;    ///< A scalar: the current learning rate of this parameter's group.
  DTensor step;  ///< A scalar: 1 in the first update. Skipped steps don't count.
  float weight_decay = 0;
  std::vector<Named<DTensor>> states;
  size_t index = 0;  ///< In its GroupUpdate.
};

namespace detail {

/// A parameter that an Optimizer trains, with its group's settings.
struct TrainedParameter {
  std::string name;
  Parameter parameter;
  int64_t offset = 0;  ///< In each slab of its rule's state.
  float lr_scale = 1;
  float weight_decay = 0;
};

/// The parameters that share a rule, in the order of the slabs, and what the rule keeps for them.
struct RuleState {
  std::vector<TrainedParameter> parameters;
  std::vector<Named<Tensor>> slabs;  ///< One for each of the rule's `state_names`.
  Tensor counter;                    ///< Two floats.
};

/// Parameters that are neighbours in the slabs, so that one kernel can take them all.
struct SlabRun {
  Tensor weight() const;
  Tensor grad() const;
  /// The weights' copy in the compute type; null if that is f32.
  Tensor copy() const;
  /// Its part of a slab of the rule's state.
  Tensor part_of(const Tensor& slab) const { return slab.slice({first->offset, first->offset + span.size()}); }

  const TrainedParameter* first;
  Range span;
};

/// The runs of those `parameters` that have a gradient. Only neighbours that are `alike` share a run.
std::vector<SlabRun> slab_runs(const std::vector<TrainedParameter>& parameters,
                               const std::function<bool(const TrainedParameter&, const TrainedParameter&)>& alike);

}  // namespace detail

/// The step of all the parameters that share a rule and have a gradient, for a rule that schedules their work itself.
/// In a pipeline, each stage sees only the parameters that it owns.
class GroupUpdate {
 public:
  GroupUpdate(const DeviceMesh& mesh, const detail::RuleState& state, Tensor lr, Tensor grad_scale);

  const DeviceMesh& mesh() const { return mesh_; }
  size_t size() const { return members_.size(); }
  /// The tensors of parameter `index`, which is below `size()`.
  ParameterUpdate parameter(size_t index) const;
  /// Stores the new values, unless the step is skipped. The tensors that `parameter` gave then hold them too.
  void apply(const ParameterUpdate& update) const;

  /// A rule that gives ranks different work says so here, with a number for each rank of the mesh. A plan then records
  /// ranks apart if their numbers differ. Only the numbers of this pipeline stage's ranks matter.
  void set_roles(std::vector<uint64_t> roles);
  /// Empty if the rule has set none.
  const std::vector<uint64_t>& roles() const { return roles_; }

  // The rest is for fused kernels, which work in place and must themselves leave a skipped step without effect.

  const detail::RuleState& state() const { return state_; }
  const detail::TrainedParameter& member(size_t index) const;
  /// Each has one `lr_scale` and one `weight_decay`.
  std::vector<detail::SlabRun> runs() const;
  const Tensor& lr() const { return lr_; }
  /// What the stored gradients must be multiplied by. It is zero if the step is skipped.
  const Tensor& grad_scale() const { return grad_scale_; }

 private:
  DeviceMesh mesh_;
  const detail::RuleState& state_;
  Tensor lr_, grad_scale_;
  std::vector<const detail::TrainedParameter*> members_;
  std::vector<uint64_t> roles_;
};

template <class Rule>
concept UpdatesOneParameter = requires(const Rule& rule, ParameterUpdate& update) { rule.update(update); };

template <class Rule>
concept UpdatesGroup = requires(const Rule& rule, GroupUpdate& update) { rule.update(update); };

/// An optimizer's arithmetic. It holds a copy of any struct that has
///
///     double lr;
///     void update(ParameterUpdate&) const;           // Or update(GroupUpdate&).
///
/// and, if it needs them,
///
///     double weight_decay;                           // For tensors of two or more dimensions.
///     std::vector<std::string> state_names() const;  // What it keeps for each parameter. It may check the settings.
///     std::string settings() const;                  // Its other settings, which the ranks then compare.
///
/// A Trainer calls `update` only to record it, so whatever changes from step to step must be a tensor.
class UpdateRule {
 public:
  template <class Rule>
    requires UpdatesOneParameter<Rule> || UpdatesGroup<Rule>
  UpdateRule(const Rule& rule) : lr_(rule.lr) {
    if constexpr (requires { rule.weight_decay; }) weight_decay_ = rule.weight_decay;
    if constexpr (requires { rule.state_names(); }) state_names_ = [rule] { return rule.state_names(); };
    if constexpr (requires { rule.settings(); }) settings_ = rule.settings();
    if constexpr (requires { Rule::kOwnCounter; }) own_counter_ = Rule::kOwnCounter;
    if constexpr (UpdatesGroup<Rule>) {
      update_ = [rule](GroupUpdate& group) { rule.update(group); };
    } else {
      update_ = one_by_one([rule](ParameterUpdate& update) { rule.update(update); });
    }
  }

  double lr() const { return lr_; }
  double weight_decay() const { return weight_decay_; }
  /// Throws if the names, or the rule's settings, are not valid.
  std::vector<std::string> state_names() const;
  /// The name in checkpoints of the rule's counter, which holds its number of updates in two digits. A fused rule with
  /// a `kOwnCounter` keeps what it likes there under that name, or nothing if the name is empty.
  std::string counter_name() const { return own_counter_ ? own_counter_ : "updates"; }
  /// Every setting, a line each.
  std::string describe() const;

  void update(GroupUpdate& group) const;

 private:
  static std::function<void(GroupUpdate&)> one_by_one(std::function<void(ParameterUpdate&)> update);

  double lr_;
  double weight_decay_ = 0;
  std::string settings_;
  const char* own_counter_ = nullptr;
  std::function<std::vector<std::string>()> state_names_;
  std::function<void(GroupUpdate&)> update_;
};

namespace detail {

/// Throws unless the optimizer's setting `name` is at least 0 and below `limit`.
void check_setting(const char* name, double value, double limit);

}  // namespace detail

}  // namespace weft
