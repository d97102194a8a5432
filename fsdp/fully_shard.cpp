#include "weft/fsdp/fully_shard.h"

#include "weft/fsdp/sharded_embedding.h"
#include "weft/fsdp/unit.h"
#include "weft/nn/parameter_state.h"
#include "weft/runtime/error.h"

namespace weft {

using namespace detail;

namespace {

/// Dimension 0, unless it counts a stack of matrices, such as experts, that would leave the ranks unevenly loaded.
int dimension_to_shard(const ParameterState& state, const DeviceMesh& axis) {
  constexpr double kMostPadding = 1.25;
  const MeshShape mesh = axis.root().shape();
  const auto padding = [&](size_t dim) {
    const int64_t extent = state.layout.range_at(mesh, std::vector(mesh.size(), 0), state.shape, dim).size();
    return static_cast<double>(round_up<int64_t>(extent, axis.size())) / static_cast<double>(extent);
  };
  return state.shape.size() > 2 && padding(0) > kMostPadding * padding(1) ? 1 : 0;
}

}  // namespace

void fully_shard(Module& module, const DeviceMesh& mesh, const FsdpOptions& options) {
  check(mesh.ndim() == 1 || mesh.ndim() == 2,
        "fully_shard: the mesh {} has {} axes; give it one to shard over, or one to replicate over and then that.",
        to_string(mesh.shape()), mesh.ndim());
  const DeviceMesh shard_axis = mesh[mesh.shape().back().name];

  std::vector<Parameter> members;
  for (const auto& [name, parameter] : module.named_parameters()) {
    const ParameterState& state = parameter.state();
    check(!state.materialized(), "fully_shard: \"{}\" has its memory already; call fully_shard before materialize.",
          name);
    if (parameter.unit()) continue;
    check((state.layout.sharded() & axes_of(mesh)) == 0,
          "fully_shard: \"{}\" is {} already; give fully_shard the data-parallel axes alone, as in mesh[\"dp\"]. "
          "Experts that are split over one of them need a call of their own first, without that axis.",
          name, to_string(state.layout, mesh));
    members.push_back(parameter);
  }
  for (const Parameter& parameter : members) {
    Layout& layout = parameter.state().layout;
    if (!parameter.shape().empty())
      layout = layout.with(shard_axis, {Shard{dimension_to_shard(parameter.state(), shard_axis)}});
  }

  const auto unit = std::make_shared<FsdpUnit>(module.path(), shard_axis);
  unit->adopt(members);
  for (const auto& [name, child] : module.named_modules()) {
    auto* table = dynamic_cast<Embedding*>(child);
    if (table && table->weight.unit() == unit) look_up_in_shards(*table);
  }

  // An embedding finds out from its input whether it needs the gather.
  const bool gathers_first = dynamic_cast<const Embedding*>(&module) == nullptr;
  module.add_hook([unit, &module, options, gathers_first](const DTensor& input, const Module::Forward& forward) {
    if (gathers_first) unit->acquire();
    Module::Outputs outputs = forward(input);
    if (options.reshard_after_forward.value_or(!module.is_root())) unit->release();
    return outputs;
  });
}

}  // namespace weft
