// The ways from local tensors to a DTensor.

#include <numeric>

#include "weft/dtensor/dtensor.h"
#include "weft/dtensor/emit.h"
#include "weft/mesh/collectives.h"
#include "weft/runtime/error.h"

namespace weft {
namespace {

int64_t sum_over(const DeviceMesh& axis, int64_t value) {
  Device& device = axis.device();
  constexpr int64_t kWords = sizeof value / sizeof(int32_t);
  const Tensor mine = Tensor::zeros(device, {kWords}, DType::i32);
  const Tensor all = Tensor::zeros(device, {kWords * axis.size()}, DType::i32);
  device.upload(mine.data(), &value, sizeof value);
  emit_collective(axis, Collective::Kind::all_gather, {{{mine, all, std::vector<int64_t>(axis.size(), kWords)}}});
  std::vector<int64_t> values(axis.size());
  device.download(values.data(), all.data(), values.size() * sizeof value);
  return std::reduce(values.begin(), values.end());
}

}  // namespace

DTensor DTensor::from_local(const Tensor& local, const DeviceMesh& mesh, const std::vector<Placement>& placements,
                            const std::optional<Shape>& shape) {
  const Layout layout = Layout::replicated(local.shape().size()).with(mesh, placements);
  if (shape) return {local, mesh, *shape, layout};

  check(!layout.sharded() || !mesh.device().recorder().recording(),
        "from_local: inside a recording, a sharded tensor needs its global shape as the last argument.");
  Shape global = local.shape();
  for (size_t dim = 0; dim < global.size(); ++dim) {
    for (const Split& split : layout.dims[dim]) global[dim] = sum_over(mesh.root_axis(split.axis), global[dim]);
  }
  return {local, mesh, global, layout};
}

DTensor distribute_tensor(const Tensor& whole, const DeviceMesh& mesh, const std::vector<Placement>& placements) {
  const Layout replicated = Layout::replicated(whole.shape().size());
  const Layout layout = replicated.with(mesh, placements);
  const Tensor copy = clone(mesh, whole);
  for (const MeshAxis& axis : mesh.shape()) {
    if (axis.size > 1) emit_collective(mesh[axis.name], Collective::Kind::broadcast, {{{copy, copy, {copy.size()}}}});
  }
  return DTensor(copy, mesh, whole.shape(), replicated).redistribute(layout);
}

}  // namespace weft
