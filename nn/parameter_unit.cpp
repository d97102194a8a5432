#include "weft/nn/parameter_unit.h"

#include <algorithm>

#include "weft/dtensor/relocate.h"
#include "weft/nn/parameter_state.h"
#include "weft/runtime/error.h"
#include "weft/runtime/recipe.h"

namespace weft {
namespace {

/// One temporary with a tensor for each of some members, shaped as ops see them. The others get a null tensor.
template <class Predicate>
std::vector<Tensor> side_by_side(const std::vector<std::shared_ptr<ParameterState>>& members, DType dtype,
                                 Predicate included) {
  const auto shape = [](const ParameterState& member) {
    return member.compute_layout.local_shape(member.mesh, member.shape);
  };
  int64_t size = 0;
  for (const auto& member : members) size += included(*member) ? slab_size(shape(*member)) : 0;
  const Tensor slab = Tensor::empty(members[0]->mesh.device(), {size}, dtype);

  std::vector<Tensor> tensors;
  int64_t offset = 0;
  for (const auto& member : members) {
    const Tensor& tensor = tensors.emplace_back(included(*member) ? slab_view(slab, offset, shape(*member)) : Tensor{});
    if (tensor) offset += slab_size(tensor.shape());
  }
  return tensors;
}

void check_unchanged(const ParameterState& state, uint64_t version_in_forward) {
  check(state.version == version_in_forward,
        "backward: \"{}\" has changed since the forward pass; run every backward pass before the optimizer's step.",
        state.name);
}

/// The accumulator that can take a gradient in `layout` as it is, if there is one.
Accumulator* accumulator_for(ParameterState& state, const Layout& layout) {
  if (layout == state.layout) return &state.grad;
  const auto found = std::ranges::find(state.unreduced, layout, &Accumulator::layout);
  if (found != state.unreduced.end()) return state.postpone_reduction || found->filled ? &*found : nullptr;
  if (!state.postpone_reduction) return nullptr;
  const Tensor local = Tensor::zeros(state.mesh.device(), layout.local_shape(state.mesh, state.shape), DType::f32);
  return &state.unreduced.emplace_back(Accumulator{layout, local});
}

void reduce_gradients(const std::vector<std::shared_ptr<ParameterState>>& members, std::vector<Gradient>& gradients) {
  const DeviceMesh& mesh = members[0]->mesh;
  const ContextGuard context(mesh.device().recorder(), Overlap::defer);
  std::vector<Move> moves;
  for (size_t i = 0; i < members.size(); ++i) {
    ParameterState& state = *members[i];
    for (const Gradient::Term& term : gradients[i].take_terms()) {
      Accumulator* found = accumulator_for(state, term.layout);
      Accumulator& target = found ? *found : state.grad;
      if (target.local.buffer() == term.local.buffer()) continue;
      moves.push_back({term.local, state.shape, term.layout, target.layout, target.claim()});
    }
  }
  relocate(mesh, std::exchange(moves, {}));

  for (const auto& state : members) {
    for (Accumulator& held : state->unreduced) {
      if (state->postpone_reduction || !std::exchange(held.filled, false)) continue;
      moves.push_back({held.local, state->shape, held.layout, state->layout, state->grad.claim()});
    }
  }
  relocate(mesh, moves);
}

}  // namespace

std::shared_ptr<ParameterUnit> ParameterUnit::create(std::string name, std::vector<Parameter> parameters) {
  auto unit = std::make_shared<ParameterUnit>();
  unit->name_ = std::move(name);
  std::ranges::stable_partition(parameters, [](const Parameter& parameter) { return parameter.shape().size() > 1; });
  for (const Parameter& parameter : parameters) {
    unit->members_.push_back(parameter.shared_->state);
    parameter.shared_->unit = unit;
  }
  return unit;
}

void ParameterUnit::remove(const ParameterState& member) {
  std::erase_if(members_, [&](const auto& state) { return state.get() == &member; });
}

std::shared_ptr<Node> ParameterUnit::make_node() {
  const DeviceMesh& mesh = members_[0]->mesh;
  auto node = std::make_shared<Node>(mesh.device().recorder(), "parameters", std::vector<Edge>{});
  const auto staging = std::make_shared<std::vector<Tensor>>();
  const auto members = std::make_shared<const Members>(members_);
  std::vector<uint64_t> versions;
  for (const auto& member : members_) versions.push_back(member->version);
  for (size_t i = 0; i < members_.size(); ++i) {
    // A weight's gradient is written where it stays, or else where the reduction reads it.
    node->outputs.emplace_back(
        mesh, members_[i]->shape, DType::f32, [members, staging, i, version = versions[i]](const Layout& layout) {
          const auto is_staged = [](const ParameterState& state) { return state.shape.size() > 1 && !state.frozen; };
          ParameterState& state = *(*members)[i];
          check_unchanged(state, version);
          if (Accumulator* accumulator = accumulator_for(state, layout)) return accumulator->claim();
          if (!is_staged(state) || layout.dims != state.compute_layout.dims) return Operand{};
          if (staging->empty()) *staging = side_by_side(*members, DType::f32, is_staged);
          return write_to((*staging)[i]);
        });
  }
  node->backward = [members, staging, versions, unit = weak_from_this()](Node& self) {
    for (size_t i = 0; i < versions.size(); ++i) check_unchanged(*(*members)[i], versions[i]);
    reduce_gradients(*members, self.outputs);
    staging->clear();
    if (const auto alive = unit.lock(); alive && alive->node_.lock().get() == &self) alive->reshard();
  };
  return node;
}

void ParameterUnit::gather() {
  if (members_.empty()) return;
  check(members_[0]->materialized(), "\"{}\" has no memory yet; call materialize or make a Trainer first.", name_);
  const DeviceMesh& mesh = members_[0]->mesh;
  Recorder& recorder = mesh.device().recorder();
  if (recorder.muted()) return;
  if (std::exchange(epoch_, recorder.epoch()) != recorder.epoch()) {
    values_.clear();
    node_.reset();
  }
  if (!values_.empty()) return;

  const ContextGuard scope(recorder, name_, recorder.context().source);
  std::shared_ptr<Node> node = node_.lock();
  if (!node) node_ = node = make_node();

  const ContextGuard overlap(recorder, Overlap::prefetch);
  recipe_ = Recipe::note(recorder, [&] {
    const std::vector<Tensor> gathered =
        side_by_side(members_, members_[0]->compute.dtype(),
                     [](const ParameterState& state) { return state.layout != state.compute_layout; });
    std::vector<Move> moves;
    for (size_t i = 0; i < members_.size(); ++i) {
      const ParameterState& state = *members_[i];
      moves.push_back({state.compute, state.shape, state.layout, state.compute_layout, write_to(gathered[i])});
    }
    const std::vector<Tensor> locals = relocate(mesh, moves);
    for (size_t i = 0; i < members_.size(); ++i) {
      const ParameterState& state = *members_[i];
      values_.emplace_back(locals[i], mesh, state.shape, state.compute_layout, state.frozen ? Edge{} : Edge{node, i});
    }
  });
}

void ParameterUnit::reshard() {
  values_.clear();
  if (const auto recipe = std::exchange(recipe_, nullptr)) recipe->evict();
}

DTensor ParameterUnit::value(const ParameterState& member) {
  gather();
  return values_[std::ranges::find(members_, &member, &std::shared_ptr<ParameterState>::get) - members_.begin()];
}

}  // namespace weft
