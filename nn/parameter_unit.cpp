#include "weft/nn/parameter_unit.h"

#include <algorithm>
#include <array>

#include "weft/dtensor/quantized.h"
#include "weft/nn/parameter_state.h"
#include "weft/runtime/error.h"
#include "weft/runtime/hash.h"

namespace weft::detail {
namespace {

/// Changes whenever a value that was made for `state` may no longer be used.
uint64_t stamp_of(const ParameterState& state) {
  const uint64_t weights = hash_combine(state.version, state.master.buffer()->writes);
  return hash_combine(hash_combine(state.mesh.device().recorder().forward_pass(), weights), state.frozen ? 1 : 0);
}

/// The accumulator that can take a gradient in `layout` as it is, if there is one.
Accumulator* accumulator_for(ParameterState& state, const Layout& layout) {
  if (layout == state.layout) return &state.grad;
  const auto found = std::ranges::find(state.unreduced, layout, &Accumulator::layout);
  if (found != state.unreduced.end()) return !state.syncs_gradient || found->filled ? &*found : nullptr;
  if (state.syncs_gradient) return nullptr;
  const Tensor local = Tensor::zeros(state.mesh.device(), layout.local_shape(state.mesh, state.shape), DType::f32);
  return &state.unreduced.emplace_back(Accumulator{layout, local});
}

/// What a unit's entry on the tape does with the gradients of one forward pass.
class UnitGradients {
 public:
  UnitGradients(ParameterUnit::Members members, int64_t overrun_rows)
      : members_(std::move(members)), overrun_rows_(overrun_rows) {
    for (const auto& member : members_) versions_.push_back(member->version);
  }

  /// A gradient is written where it is to stay, or else beside its neighbours, where the reduction reads it.
  Operand destination(size_t index, const Layout& layout) {
    ParameterState& state = unchanged_member(index);
    if (Accumulator* accumulator = accumulator_for(state, layout)) return accumulator->claim();
    if (state.frozen || layout.dims != state.compute_layout.dims) return {};
    // Vectors have a temporary of their own, since a norm's gradient often comes long before the matrices'.
    std::vector<Tensor>& staged = staging_[state.is_vector() ? 1 : 0];
    if (staged.empty()) {
      const auto alike = [&](size_t i) {
        return !members_[i]->frozen && members_[i]->is_vector() == state.is_vector();
      };
      staged = side_by_side(members_, DType::f32, alike, state.is_vector() ? 0 : overrun_rows_ * longest_row());
    }
    return write_to(staged[index]);
  }

  void reduce(std::vector<Gradient>& gradients, const std::function<void(const DeviceMesh&, std::vector<Move>)>& emit) {
    for (size_t i = 0; i < members_.size(); ++i) unchanged_member(i);
    const DeviceMesh& mesh = members_[0]->mesh;
    const ContextGuard context(mesh.device().recorder(), Overlap::defer, members_[0].get());
    std::vector<Move> moves;
    for (size_t i = 0; i < members_.size(); ++i) {
      ParameterState& state = *members_[i];
      for (const Gradient::Term& term : gradients[i].take_terms()) {
        Accumulator* found = accumulator_for(state, term.layout);
        Accumulator& target = found ? *found : state.grad;
        if (target.local.buffer() == term.local.buffer()) continue;
        moves.push_back({term.local, state.shape, term.layout, target.layout, target.claim()});
      }
    }
    emit(mesh, std::exchange(moves, {}));

    for (const auto& state : members_) {
      for (Accumulator& held : state->unreduced) {
        if (!state->syncs_gradient || !std::exchange(held.filled, false)) continue;
        moves.push_back({held.local, state->shape, held.layout, state->layout, state->grad.claim()});
      }
    }
    emit(mesh, std::move(moves));
    staging_ = {};
  }

 private:
  ParameterState& unchanged_member(size_t index) const {
    ParameterState& state = *members_[index];
    check(state.frozen || state.version == versions_[index],
          "backward: \"{}\" has changed since the forward pass; run every backward pass before the optimizer's step.",
          state.name);
    return state;
  }

  int64_t longest_row() const {
    int64_t longest = 0;
    for (const auto& member : members_) {
      const Shape local = member->compute_layout.local_shape(member->mesh, member->shape);
      if (!member->is_vector()) longest = std::max(longest, product(std::span(local).subspan(1)));
    }
    return longest;
  }

  ParameterUnit::Members members_;
  int64_t overrun_rows_;
  std::vector<uint64_t> versions_;              ///< In the forward pass.
  std::array<std::vector<Tensor>, 2> staging_;  ///< For the matrices and for the vectors.
};

}  // namespace

std::vector<Tensor> side_by_side(const ParameterUnit::Members& members, DType dtype,
                                 const std::function<bool(size_t)>& included, int64_t spare) {
  const auto shape = [&](size_t i) {
    return members[i]->compute_layout.local_shape(members[i]->mesh, members[i]->shape);
  };
  std::vector<int64_t> offsets{0};
  for (size_t i = 0; i < members.size(); ++i) offsets.push_back(offsets[i] + (included(i) ? slab_size(shape(i)) : 0));
  const Tensor slab = Tensor::empty(members[0]->mesh.device(), {offsets.back() + spare}, dtype);

  std::vector<Tensor> tensors(members.size());
  for (size_t i = 0; i < members.size(); ++i) {
    if (included(i)) tensors[i] = slab_view(slab, offsets[i], shape(i));
  }
  return tensors;
}

void ParameterUnit::adopt(std::vector<Parameter> parameters) {
  std::ranges::stable_sort(parameters, {}, [](const Parameter& parameter) { return parameter.state().order(); });
  for (const Parameter& parameter : parameters) {
    adopted_.push_back(parameter.shared_->state);
    parameter.shared_->unit = shared_from_this();
  }
  members_ = adopted_;
}

void ParameterUnit::update_members() {
  members_ = adopted_;
  std::erase_if(members_, [](const auto& state) { return !state->used_here; });
  node_ = nullptr;
  values_.clear();
}

size_t ParameterUnit::index_of(const ParameterState& member) const {
  return std::ranges::find(members_, &member, &std::shared_ptr<ParameterState>::get) - members_.begin();
}

bool ParameterUnit::is_current(size_t index) {
  const ParameterState& member = *members_[index];
  check(member.materialized(), "\"{}\" has no memory yet; call materialize or make a Trainer first.", name_);
  member.slabs->sync(member.mesh);
  return node_ && stamps_[index] == stamp_of(member);
}

void ParameterUnit::begin_pass() {
  const DeviceMesh& mesh = members_[0]->mesh;
  Recorder& recorder = mesh.device().recorder();
  bool current = true;
  for (size_t i = 0; i < members_.size(); ++i) current &= is_current(i);
  if (current) return;

  values_.clear();
  stamps_.clear();
  const ContextGuard scope(recorder, name_, recorder.context().source);
  node_ = std::make_shared<Node>(recorder, "parameters", std::vector<Edge>{});
  const auto gradients = std::make_shared<UnitGradients>(members_, reduction_.overrun_rows);
  for (size_t i = 0; i < members_.size(); ++i) {
    stamps_.push_back(stamp_of(*members_[i]));
    node_->outputs.emplace_back(mesh, members_[i]->shape, DType::f32,
                                [gradients, i](const Layout& layout) { return gradients->destination(i, layout); });
  }
  node_->backward = [gradients, emit = reduction_.emit, unit = weak_from_this()](Node& self) {
    gradients->reduce(self.outputs, emit);
    if (const auto alive = unit.lock(); alive && alive->node_.get() == &self) alive->release();
  };
}

Edge ParameterUnit::edge_of(size_t index) const { return members_[index]->frozen ? Edge{} : Edge{node_, index}; }

std::vector<Tensor> ParameterUnit::local_values() {
  std::vector<Tensor> locals;
  locals.reserve(members_.size());
  for (const auto& member : members_) locals.push_back(member->compute);
  return locals;
}

void ParameterUnit::acquire() {
  if (members_.empty() || (members_[0]->compute && members_[0]->mesh.device().recorder().stands_in_for_weights()))
    return;
  begin_pass();
  if (!values_.empty()) return;

  Recorder& recorder = members_[0]->mesh.device().recorder();
  const ContextGuard scope(recorder, name_, recorder.context().source);
  const std::vector<Tensor> locals = local_values();
  for (size_t i = 0; i < members_.size(); ++i) {
    const ParameterState& member = *members_[i];
    const Tensor local =
        member.arrives_quantized()
            ? placeholder_for_quantized(locals[i], member.compute_layout.local_shape(member.mesh, member.shape))
            : locals[i];
    values_.emplace_back(local, member.mesh, member.shape, member.compute_layout, edge_of(i));
  }
}

DTensor ParameterUnit::value(const ParameterState& member) {
  const size_t index = index_of(member);
  if (values_.empty() || !is_current(index)) acquire();
  return values_[index];
}

DTensor ParameterUnit::stored_value(const ParameterState& member) {
  begin_pass();
  return {member.compute, member.mesh, member.shape, member.layout, edge_of(index_of(member))};
}

}  // namespace weft::detail
