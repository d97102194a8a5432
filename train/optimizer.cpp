#include "weft/train/optimizer.h"

#include <algorithm>
#include <map>

#include "weft/dtensor/emit.h"
#include "weft/nn/parameter_state.h"
#include "weft/runtime/error.h"
#include "weft/runtime/hash.h"
#include "weft/runtime/scope_exit.h"

namespace weft {

using namespace detail;

namespace {

bool is_in_group(const Named<Parameter>& parameter, const ParameterGroup& group) {
  return path_matches(group.pattern, parameter.name) &&
         (!group.filter || group.filter(parameter.name, parameter.item.shape()));
}

/// Null if no group matches.
const ParameterGroup* group_for(const Named<Parameter>& parameter, const OptimizerOptions& options) {
  const auto found =
      std::ranges::find_if(options.groups, [&](const auto& group) { return is_in_group(parameter, group); });
  return found == options.groups.end() ? nullptr : &*found;
}

void check_group(const ParameterGroup& group, const UpdateRule& rule, const std::vector<Named<Parameter>>& parameters) {
  check(std::ranges::any_of(parameters, [&](const auto& named) { return is_in_group(named, group); }),
        "Optimizer: the group \"{}\" matches no parameter; \"**.bias\" is an example that matches at any depth.",
        group.pattern);
  check_setting("lr_scale", group.lr_scale, INFINITY);
  if (!group.rule) return;
  check_setting("the learning rate", group.rule->lr(), INFINITY);
  check(rule.lr() > 0 || group.rule->lr() == rule.lr(),
        "Optimizer: the learning rate of the group \"{}\" follows the optimizer's in proportion, so that one must be "
        "positive, but is {}. Give the peak rate here, and call set_learning_rate to start lower.",
        group.pattern, rule.lr());
}

}  // namespace

const UpdateRule& detail::rule_for(const Named<Parameter>& parameter, const UpdateRule& rule,
                                   const OptimizerOptions& options) {
  const ParameterGroup* group = group_for(parameter, options);
  return group && group->rule ? *group->rule : rule;  // NOLINT(bugprone-return-const-ref-from-parameter)
}

std::string to_string(const UpdateRule& rule, const OptimizerOptions& options) {
  std::string text = rule.describe();
  for (const auto& [pattern, lr_scale, decay, own_rule, filter] : options.groups) {
    text += fmt::format("group {} {} {}\n", pattern, lr_scale, decay ? std::to_string(*decay) : "default");
    if (own_rule) text += own_rule->describe();
  }
  return text + fmt::format("clip {}\n", options.clip);
}

Optimizer::Optimizer(const Module& model, const UpdateRule& rule, const OptimizerOptions& options)
    : clip_(options.clip) {
  check(options.clip > 0, "Optimizer: clip must be positive, or INFINITY for none, but is {}.", options.clip);
  const std::vector<Named<Parameter>> parameters = model.named_parameters();
  for (const ParameterGroup& group : options.groups) check_group(group, rule, parameters);

  std::map<std::string, const UpdateRule*> rule_with_suffix;
  for (const Named<Parameter>& named : parameters) {
    const auto& [name, parameter] = named;
    if (parameter.frozen()) continue;
    mesh_ = parameter.master().mesh();
    const ParameterGroup* found = group_for(named, options);
    const ParameterGroup settings = found ? *found : ParameterGroup{};
    const UpdateRule& own = rule_for(named, rule, options);
    const double decay = settings.weight_decay.value_or(parameter.shape().size() > 1 ? own.weight_decay() : 0);
    check_setting("weight_decay", decay, INFINITY);
    const double lr_scale = settings.lr_scale * (own.lr() == rule.lr() ? 1 : own.lr() / rule.lr());

    const std::string suffix = settings.rule ? '/' + settings.pattern : "";
    check(rule_with_suffix.try_emplace(suffix, &own).first->second == &own,
          "Optimizer: two groups with rules have the pattern \"{}\", which names their state; write it in two ways.",
          settings.pattern);
    auto group = std::ranges::find(groups_, suffix, &Group::suffix);
    if (group == groups_.end()) group = groups_.insert(group, Group{{}, own, suffix});
    group->parameters.push_back({name, parameter, 0, static_cast<float>(lr_scale), static_cast<float>(decay)});
  }
  check(!groups_.empty(), "Optimizer: the model has no parameters to train: none is registered, or all are frozen.");

  for (Group& group : groups_) allocate_state(group);
  scalars_ = Tensor::zeros(mesh_.device(), {kScalars}, DType::f32);
  set_learning_rate(rule.lr());
}

void Optimizer::allocate_state(Group& group) const {
  std::ranges::stable_sort(group.parameters, {}, [](const auto& member) { return member.parameter.state().order(); });
  int64_t size = 0;
  for (TrainedParameter& member : group.parameters) {
    member.offset = std::exchange(size, size + member.parameter.state().span.size());
  }
  for (const std::string& name : group.rule.state_names()) {
    group.slabs.push_back({name, Tensor::zeros(mesh_.device(), {size}, DType::f32)});
  }
  group.counter = Tensor::zeros(mesh_.device(), {2}, DType::f32);
}

void Optimizer::set_learning_rate(double lr) {
  const auto value = static_cast<float>(lr);
  check_setting("the learning rate", value, INFINITY);
  mesh_.device().upload(scalars_.data() + kLearningRate * sizeof value, &value, sizeof value);
}

void Optimizer::emit_clipping(const DTensor& count) const {
  // Of the ranks that hold copies of a gradient, only the first counts it.
  const AxisSet everywhere = axes_of(mesh_);
  const auto counts_here = [&](const TrainedParameter& member) {
    return is_first_on(mesh_, everywhere & ~member.parameter.state().master_layout().sharded());
  };
  const auto alike = [&](const auto& a, const auto& b) { return counts_here(a) == counts_here(b); };
  const Tensor squares = Tensor::empty(mesh_.device(), {}, DType::f32);
  emit_map(mesh_, "zero", formulas::Fill{}, {write_to(squares)});
  for (const Group& group : groups_) {
    for (const SlabRun& run : slab_runs(group.parameters, alike)) {
      emit_sum(mesh_, counts_here(*run.first) ? run.grad() : run.grad().slice({}), add_to(squares), {.squares = true});
    }
  }

  const Tensor divisor = count ? count.full_tensor() : Tensor::empty(mesh_.device(), {}, DType::f32);
  if (!count) emit_map(mesh_, "one", formulas::Fill{1}, {write_to(divisor)});
  emit_map(mesh_, "clip", formulas::ClipGradients{static_cast<float>(clip_)},
           {DTensor(squares, mesh_, {}, {.partial = everywhere}).full_tensor(), divisor, write_to(scalar(kGradNorm)),
            write_to(scalar(kGradScale))});
}

void Optimizer::step(const DTensor& count) {
  Recorder& recorder = mesh_.device().recorder();
  const ContextGuard context(recorder, "optimizer");
  // Observers follow the model's ops, which every pipeline stage goes through. A rule's ops differ between stages.
  const ScopeExit resume([&, observer = recorder.op_observer()] { recorder.set_op_observer(observer); });
  recorder.set_op_observer(nullptr);

  for (const Group& group : groups_) {
    for (const TrainedParameter& member : group.parameters) member.parameter.state().slabs->sync(mesh_);
  }
  emit_clipping(count);
  roles_.clear();
  for (const Group& group : groups_) {
    GroupUpdate update(mesh_, group, scalar(kLearningRate), scalar(kGradScale));
    group.rule.update(update);
    roles_.resize(std::max(roles_.size(), update.roles().size()));
    std::transform(update.roles().begin(), update.roles().end(), roles_.begin(), roles_.begin(), hash_combine);
    for (const TrainedParameter& member : group.parameters) {
      member.parameter.zero_grad();
      ++member.parameter.state().version;
      if (!recorder.recording()) member.parameter.state().slabs->mark_updated();
    }
  }
}

Optimizer::Report Optimizer::report() const {
  float values[kScalars];
  mesh_.device().download(values, scalars_.data(), sizeof values);
  return {values[kGradNorm], values[kGradScale] > 0};
}

StateDict Optimizer::state_dict() const {
  StateDict tensors;
  for (const Group& group : groups_) {
    for (const auto& [name, slab] : group.slabs) {
      for (const TrainedParameter& member : group.parameters) {
        const ParameterState& state = member.parameter.state();
        const Tensor local = slab_view(slab, member.offset, state.master.shape());
        tensors[name + '/' + member.name] = DTensor(local, mesh_, state.shape, state.master_layout());
      }
    }
    if (const std::string name = group.rule.counter_name(); !name.empty()) {
      tensors[name + group.suffix] = DTensor(group.counter, mesh_, {2}, Layout::replicated(1));
    }
  }
  return tensors;
}

std::vector<Named<Tensor>> Optimizer::moments() const {
  std::vector<Named<Tensor>> slabs;
  for (const Group& group : groups_) slabs.insert(slabs.end(), group.slabs.begin(), group.slabs.end());
  return slabs;
}

}  // namespace weft
