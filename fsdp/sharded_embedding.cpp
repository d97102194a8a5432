#include "weft/fsdp/sharded_embedding.h"

#include "weft/dtensor/signature.h"
#include "weft/nn/parameter_state.h"
#include "weft/nn/parameter_unit.h"

namespace weft::detail {
namespace {

/// Compares the bytes for each column: rows out and their gradients back, against the table out and its f32 gradient
/// back.
bool rows_cost_less(const ParameterState& table, const DTensor& ids) {
  int64_t table_rows = table.shape[0];
  for (const Split& split : table.compute_layout.dims[0]) table_rows /= table.mesh.shape()[split.axis].size;
  const int64_t element = size_of(table.compute.dtype());
  return 2 * product(ids.shape()) * element < table_rows * (element + size_of(DType::f32));
}

DTensor look_up(const Parameter& weight, const DTensor& ids, int64_t padding_id) {
  const ParameterState& state = weight.state();
  if (!state.materialized() || !state.used_here || state.mesh.device().recorder().stands_in_for_weights() ||
      !state.is_fully_sharded() || weight.unit()->size() != 1 || !rows_cost_less(state, ids)) {
    return embedding(ids, weight.value(), padding_id);
  }
  // The result gets the layout of an ordinary lookup, so that nothing after it depends on the choice. The other stages
  // of a pipeline rely on that.
  const Shape gathered = state.compute_layout.local_shape(state.mesh, state.shape);
  const DTensor whole(Tensor::placeholder(state.mesh.device(), gathered, state.compute.dtype()), state.mesh,
                      state.shape, state.compute_layout);
  const Layout ordinary = propagate("embedding", embedding_signature(), std::vector{ids, whole}).outputs[0].layout;
  return embedding(ids, weight.unit()->stored_value(state), padding_id).redistribute(ordinary);
}

}  // namespace

void look_up_in_shards(Embedding& table) {
  table.set_lookup([&table](const DTensor& ids, int64_t padding_id) { return look_up(table.weight, ids, padding_id); });
}

}  // namespace weft::detail
