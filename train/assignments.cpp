#include "weft/train/assignments.h"

#include <algorithm>

#include "weft/dtensor/emit.h"
#include "weft/dtensor/relocate.h"

namespace weft::detail {

void Assignments::emit_add(const Parameter& parameter, const DTensor& value, int64_t samples) {
  const ParameterState& state = parameter.state();
  const DeviceMesh& mesh = state.mesh;
  if (mesh.device().recorder().muted()) return;
  auto found = std::ranges::find(pending_, parameter, &Pending::parameter);
  if (found == pending_.end()) {
    const auto zeros = [&](const Shape& shape) {
      return Accumulator{{}, Tensor::zeros(mesh.device(), shape, DType::f32)};
    };
    found = pending_.insert(found, {parameter, zeros(state.master.shape()), zeros({})});
  }
  const auto weight = static_cast<float>(samples);
  const Tensor shard = relocate(mesh, Move{value.to_local(), state.shape, value.layout(), state.master_layout()});
  emit_map(mesh, "assign.add", formulas::Affine{weight}, {shard, found->sum.claim()});
  emit_map(mesh, "assign.add", formulas::Fill{weight}, {found->samples.claim()});
}

void Assignments::emit_apply(const Tensor& when) const {
  for (const auto& [parameter, sum, samples] : pending_) {
    const ParameterState& state = parameter.state();
    const Tensor copy = state.compute.dtype() != state.master.dtype() ? state.compute : Tensor{};
    emit_map(state.mesh, "assign.mean", formulas::Divide{}, {sum.local, samples.local, write_to(sum.local)});
    emit_map(state.mesh, "assign", formulas::AssignIf{},
             {sum.local, state.master, when, write_to(state.master), write_to(copy)});
  }
}

}  // namespace weft::detail
