#include "weft/dtensor/ops/linear.h"

#include <algorithm>

#include "weft/dtensor/ops/elementwise.h"
#include "weft/dtensor/ops/local_linear.h"
#include "weft/dtensor/ops/swiglu.h"
#include "weft/runtime/error.h"

namespace weft {

using namespace detail;

namespace {

Sharding shard_projection(const DTensor& x, const LinearWeights& projection) {
  const auto& [weight, bias, adapter, gemm_dtype] = projection;
  Signature signature{.factors = "... i, o i, o -> ... o", .weights = {1}, .addends = {2}, .optional = {2}};
  if (!adapter.a && !adapter.b) return propagate("linear", signature, std::vector{x, weight, bias});
  signature.factors = "... i, o i, o, r i, o r -> ... o";
  signature.whole = "r";
  return propagate("linear", signature, std::vector{x, weight, bias, adapter.a, adapter.b});
}

std::vector<LinearGroup> group_projections(const DTensor& x, const std::vector<LinearWeights>& projections) {
  std::vector<LinearGroup> groups;
  for (const LinearWeights& projection : projections) {
    const Sharding own = shard_projection(x, projection);
    if (groups.empty() || own.inputs[0] != groups.back().sharding.inputs[0] ||
        projection.gemm_dtype != groups.back().gemm_dtype) {
      groups.push_back({.sharding = {.inputs = {own.inputs[0]}}, .inputs = {x}, .gemm_dtype = projection.gemm_dtype});
    }
    LinearGroup& group = groups.back();
    std::vector<Sharding::Port>& ports = group.sharding.inputs;
    const size_t index = group.sharding.outputs.size();
    const auto place = static_cast<ptrdiff_t>(1 + 2 * index);
    group.inputs.insert(group.inputs.begin() + place, {projection.weight, projection.bias});
    ports.insert(ports.begin() + place, {own.inputs[1], own.inputs[2]});
    group.sharding.outputs.push_back(own.outputs[0]);
    if (!projection.adapter.a) continue;
    group.adapters.push_back({index, projection.adapter.scale});
    group.inputs.insert(group.inputs.end(), {projection.adapter.a, projection.adapter.b});
    ports.insert(ports.end(), {own.inputs[3], own.inputs[4]});
  }
  return groups;
}

/// Makes the epilogue's residual an input of the op, if the GEMM can add it to the output as that is laid out.
void absorb_residual(LinearGroup& group) {
  const DTensor &x = group.inputs[0], &residual = group.epilogue.residual;
  const Sharding::Port& output = group.sharding.outputs[0];
  const OpObserver* observer = x.mesh().device().recorder().op_observer();
  group.residual_absorbed = residual && residual.shape() == output.shape && residual.layout() == output.layout &&
                            output.layout.partial == 0 && residual.dtype() == x.dtype() &&
                            !(observer && observer->reads_outputs());
  if (!group.residual_absorbed) return;
  group.inputs.push_back(residual);
  group.sharding.inputs.push_back(output);
}

}  // namespace

std::vector<DTensor> detail::run_linear_groups(const DTensor& x, const std::vector<LinearWeights>& projections,
                                               const LinearEpilogue& epilogue,
                                               const std::function<std::vector<DTensor>(LinearGroup&)>& run) {
  check((!epilogue.swiglu || projections.size() == 2) && (!epilogue.residual || projections.size() == 1),
        "linear: SwiGLU follows two projections and a residual follows one, but there are {}.", projections.size());
  std::vector<LinearGroup> groups = group_projections(x, projections);
  if (groups.size() == 1 && x.mesh().device().recorder().options().fuse && groups[0].gemm_dtype == GemmDType::none)
    groups[0].epilogue = epilogue;
  std::vector<DTensor> results;
  for (LinearGroup& group : groups) std::ranges::move(run(group), std::back_inserter(results));

  if (epilogue.swiglu) return {finish_swiglu(results[0], results[1], groups[0].activation)};
  if (epilogue.residual && !groups[0].residual_absorbed) return {epilogue.residual + results[0]};
  return results;
}

std::vector<DTensor> detail::run_whole_linear(LinearGroup& group) {
  absorb_residual(group);
  OpCall op("linear", group.sharding, group.inputs);
  const LocalLinear local(op, group);
  const bool adds = group.residual_absorbed;
  local.allocate_outputs(op, group);
  local.emit_forward(local.gemm_weights(), {}, op.outputs(), adds ? op.input(local.residual_input()) : Tensor{},
                     group.activation);
  return op.finish([local, adds](OpBackward& back) {
    const LinearGradients grads = local.output_gradients(back);
    local.input_gradient(back, grads)({});
    local.emit_parameter_gradients(back, grads);
    if (adds) back.pass(local.residual_input(), grads.outputs[0]);
  });
}

std::vector<DTensor> linear(const OpArgument& x, const std::vector<LinearWeights>& projections,
                            const LinearEpilogue& epilogue) {
  return run_linear_groups(x, projections, epilogue, run_whole_linear);
}

DTensor linear(const OpArgument& x, const DTensor& weight, const DTensor& bias) {
  return linear(x, std::vector<LinearWeights>{{weight, bias}})[0];
}

}  // namespace weft
