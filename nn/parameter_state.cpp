#include "weft/nn/parameter_state.h"

#include "weft/dtensor/emit.h"

namespace weft::detail {

void Slabs::sync(const DeviceMesh& mesh) {
  if (synced_writes == master.buffer()->writes || mesh.device().recorder().recording()) return;
  if (compute.dtype() != master.dtype()) emit_copy(mesh, master, write_to(compute));
  synced_writes = master.buffer()->writes;
}

Layout ParameterPlacement::master_layout() const {
  Layout result = layout;
  if (stage) result.dims[0].push_back(*stage);
  return result;
}

int64_t ParameterPlacement::padded_size(const DeviceMesh& mesh) const {
  Shape local = compute_layout.local_shape(mesh, shape);
  for (size_t dim = 0; dim < local.size(); ++dim) {
    for (const Split& split : std::span(layout.dims[dim]).subspan(compute_layout.dims[dim].size())) {
      local[dim] = ceil_div<int64_t>(local[dim], mesh.root_axis(split.axis).size());
    }
  }
  return product(local);
}

ParameterPlacement ParameterPlacement::quantized(const DeviceMesh& mesh) const {
  ParameterPlacement result = *this;
  result.shape.back() = quantized_cols(compute_layout.local_shape(mesh, shape).back());
  result.layout.dims.back() = result.compute_layout.dims.back() = {};
  return result;
}

bool ParameterState::arrives_quantized() const {
  if (is_held_quantized()) return true;
  if (gemm_dtype == GemmDType::none || !is_fully_sharded()) return false;
  // It goes by rank 0's columns, so that all ranks decide alike.
  const int64_t cols =
      compute_layout.range_at(mesh.shape(), coordinates_of(mesh.shape(), 0), shape, shape.size() - 1).size();
  return quantized_cols(cols) < cols;
}

ParameterPlacement ParameterState::compute_placement() const {
  return is_held_quantized() ? quantized(mesh) : static_cast<const ParameterPlacement&>(*this);
}

}  // namespace weft::detail
