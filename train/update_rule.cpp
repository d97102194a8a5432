#include "weft/train/update_rule.h"

#include <algorithm>

#include "weft/dtensor/emit.h"
#include "weft/nn/parameter_state.h"
#include "weft/runtime/error.h"

namespace weft {

using namespace detail;

namespace {

/// Where a parameter's weight is stored, and then each tensor of its state.
std::vector<Tensor> stored_tensors(const RuleState& state, const TrainedParameter& member) {
  std::vector stored{member.parameter.state().master};
  for (const auto& [name, slab] : state.slabs) stored.push_back(slab_view(slab, member.offset, stored[0].shape()));
  return stored;
}

}  // namespace

void detail::check_setting(const char* name, double value, double limit) {
  check(value >= 0 && value < limit, "Optimizer: {} must be at least 0 and below {}, but is {}.", name, limit, value);
}

DTensor& ParameterUpdate::state(std::string_view state_name) {
  const auto found = std::ranges::find(states, state_name, &Named<DTensor>::name);
  check(found != states.end(), "Optimizer: the rule has no state \"{}\"; list it in state_names().", state_name);
  return found->item;
}

Tensor SlabRun::weight() const { return first->parameter.state().slabs->master.slice(span); }
Tensor SlabRun::grad() const { return first->parameter.state().slabs->grad.slice(span); }

Tensor SlabRun::copy() const {
  const Tensor& compute = first->parameter.state().slabs->compute;
  return compute.dtype() == DType::f32 ? Tensor{} : compute.slice(span);
}

std::vector<SlabRun> detail::slab_runs(
    const std::vector<TrainedParameter>& parameters,
    const std::function<bool(const TrainedParameter&, const TrainedParameter&)>& alike) {
  std::vector<SlabRun> runs;
  const TrainedParameter* previous = nullptr;
  for (const TrainedParameter& member : parameters) {
    const ParameterState& state = member.parameter.state();
    if (!state.grad.filled) continue;
    if (previous && previous + 1 == &member && previous->parameter.state().slabs == state.slabs &&
        runs.back().span.end == state.span.begin && alike(*previous, member)) {
      runs.back().span.end = state.span.end;
    } else {
      runs.push_back({&member, state.span});
    }
    previous = &member;
  }
  return runs;
}

GroupUpdate::GroupUpdate(const DeviceMesh& mesh, const RuleState& state, Tensor lr, Tensor grad_scale)
    : mesh_(mesh), state_(state), lr_(std::move(lr)), grad_scale_(std::move(grad_scale)) {
  for (const TrainedParameter& member : state.parameters) {
    const ParameterState& stored = member.parameter.state();
    if (stored.grad.filled && stored.owned_here(mesh)) members_.push_back(&member);
  }
}

const TrainedParameter& GroupUpdate::member(size_t index) const {
  check(index < size(), "Optimizer: the rule asked for parameter {} of a group of {}.", index, size());
  return *members_[index];
}

void GroupUpdate::set_roles(std::vector<uint64_t> roles) {
  check(std::ssize(roles) == mesh_.size(), "Optimizer: the rule gave {} roles for {} ranks.", roles.size(),
        mesh_.size());
  roles_ = std::move(roles);
}

std::vector<SlabRun> GroupUpdate::runs() const {
  return slab_runs(state_.parameters, [](const TrainedParameter& a, const TrainedParameter& b) {
    return a.lr_scale == b.lr_scale && a.weight_decay == b.weight_decay;
  });
}

ParameterUpdate GroupUpdate::parameter(size_t index) const {
  const TrainedParameter& trained = member(index);
  const ParameterState& state = trained.parameter.state();
  // The layout leaves out the pipeline's axis, so no op of the rule involves another stage.
  const auto whole = [&](const Tensor& local) { return DTensor(local, mesh_, state.shape, state.layout); };
  const auto compute = [&](const char* name, const Formula& formula, std::vector<Operand> operands, Shape shape) {
    Tensor result = Tensor::empty(mesh_.device(), std::move(shape), DType::f32);
    operands.push_back(write_to(result));
    emit_map(mesh_, name, formula, operands);
    return result;
  };
  const Tensor grad = compute("scale", formulas::Multiply{}, {state.grad.local, grad_scale_}, state.master.shape());
  const Tensor lr = compute("lr", formulas::Affine{trained.lr_scale}, {lr_}, {});
  const Tensor step =
      compute("step", formulas::Add{0x1p24F}, {state_.counter.slice({0, 1}), state_.counter.slice({1, 2})}, {});

  const std::vector<Tensor> stored = stored_tensors(state_, trained);
  ParameterUpdate update{.name = trained.name,
                         .weight = whole(stored[0]),
                         .grad = whole(grad),
                         .lr = {lr, mesh_, {}, {}},
                         .step = {step, mesh_, {}, {}},
                         .weight_decay = trained.weight_decay,
                         .index = index};
  for (size_t i = 1; i < stored.size(); ++i) update.states.push_back({state_.slabs[i - 1].name, whole(stored[i])});
  return update;
}

void GroupUpdate::apply(const ParameterUpdate& update) const {
  const TrainedParameter& trained = member(update.index);
  const ParameterState& state = trained.parameter.state();
  const std::vector<Tensor> stored = stored_tensors(state_, trained);
  check(update.states.size() + 1 == stored.size(), "Optimizer: a rule can't add or remove state; use state_names().");

  std::vector<Tensor> values;
  for (size_t i = 0; i < stored.size(); ++i) {
    const DTensor& value = i == 0 ? update.weight : update.states[i - 1].item;
    check(value && value.shape() == state.shape,
          "Optimizer: the rule's new {} of \"{}\" must have the shape {}, not {}.",
          i == 0 ? "weight" : state_.slabs[i - 1].name, trained.name, to_string(state.shape),
          value ? to_string(value.shape()) : "be null");
    // One tensor's old value may be another's new one, and must then be saved before the first is overwritten.
    const Tensor local = value.redistribute(state.layout).to_local();
    const bool is_stored = std::ranges::count(stored, local.buffer(), &Tensor::buffer) > 0;
    values.push_back(is_stored ? clone(mesh_, local) : local);
  }
  for (size_t i = 0; i < stored.size(); ++i) {
    const Tensor copy = i == 0 && state.compute.dtype() != DType::f32 ? state.compute : Tensor{};
    emit_map(mesh_, "assign", formulas::AssignIf{},
             {values[i], stored[i], grad_scale_, write_to(stored[i]), write_to(copy)});
  }
}

std::vector<std::string> UpdateRule::state_names() const {
  std::vector<std::string> names = state_names_ ? state_names_() : std::vector<std::string>{};
  for (const std::string& name : names) {
    check(!name.empty() && name.find('/') == std::string::npos && name != counter_name() &&
              std::ranges::count(names, name) == 1,
          "Optimizer: \"{}\" can't name a rule's state. Give each a name of its own, other than \"{}\", with no slash.",
          name, counter_name());
  }
  return names;
}

std::string UpdateRule::describe() const {
  std::string text = fmt::format("lr {}\nweight_decay {}\n", lr_, weight_decay_);
  for (const std::string& name : state_names()) text += fmt::format("state {}\n", name);
  return settings_.empty() ? text : text + settings_ + '\n';
}

void UpdateRule::update(GroupUpdate& group) const {
  if (!own_counter_) {
    const Tensor low = group.state().counter.slice({0, 1}), high = group.state().counter.slice({1, 2});
    emit_map(group.mesh(), "count_up", formulas::CountUp{},
             {low, high, group.grad_scale(), write_to(low), write_to(high)});
  }
  update_(group);
}

std::function<void(GroupUpdate&)> UpdateRule::one_by_one(std::function<void(ParameterUpdate&)> update) {
  return [update = std::move(update)](GroupUpdate& group) {
    for (size_t i = 0; i < group.size(); ++i) {
      ParameterUpdate parameter = group.parameter(i);
      update(parameter);
      group.apply(parameter);
    }
  };
}

}  // namespace weft
