#include "weft/rpc/autograd.h"

#include "weft/dtensor/emit.h"
#include "weft/rpc/agent.h"
#include "weft/rpc/pass.h"

namespace weft::rpc {

using namespace detail;

namespace {

/// The axes along which the ranks have copies of one tensor.
AxisSet replicated_axes(const DeviceMesh& mesh, const Layout& layout) {
  return weft::detail::axes_of(mesh.root()) & ~(layout.sharded() | layout.partial);
}

/// `source`'s memory as a tensor on another mesh. Between the two meshes, each rank has its own share of a gradient. So
/// the copies of a replicated tensor divide its gradient among them on the way out, and add theirs up on the way in.
DTensor on_other_mesh(const DTensor& source, const DeviceMesh& mesh, const Shape& shape, const Layout& layout) {
  using namespace weft::detail;
  if (!source.requires_grad()) return {source.to_local(), mesh, shape, layout, Edge{}};
  const int copies = rank_count(axes_in(mesh.root().shape(), replicated_axes(mesh, layout)));
  // The gradient of a partial sum is the same on all ranks.
  const Layout from{layout.dims}, to{source.layout().dims, replicated_axes(source.mesh(), source.layout())};

  const Edge edge{std::make_shared<Node>(mesh.device().recorder(), "local tensor", std::vector{source.edge()})};
  edge.node->outputs.emplace_back(mesh.root(), shape, source.dtype());
  edge.node->backward = [mesh, from, to, copies](Node& node) {
    const Tensor gradient = node.outputs[0].take(from);
    if (copies == 1) return node.inputs[0].gradient().add(to, gradient);
    emit_map(mesh, "share", formulas::Affine{.scale = 1.0F / static_cast<float>(copies)},
             {gradient, node.inputs[0].gradient().destination(to, /*may_accumulate=*/false)});
  };
  return {source.to_local(), mesh, shape, layout, edge};
}

}  // namespace

Gradients& Gradients::operator+=(const Gradients& other) {
  for (const RRef<Pass>& part : std::vector(other.parts)) {
    const auto own = std::ranges::find(parts, part.owner(), &AnyRRef::owner);
    if (own == parts.end()) {
      parts.push_back(part);
    } else {
      *own = add_passes(*own, part);
    }
  }
  return *this;
}

Gradients backward(Worker& worker, const std::vector<BackwardRoot>& roots) {
  worker.agent().check_usable();
  const std::vector<weft::detail::Edge> edges = weft::detail::seed_gradients(roots);
  const RRef<Pass> own = start_pass(worker, worker.agent().next_id());
  Pass& pass = own.local_value();
  Gradients gradients = pass.explore(edges, {{own}}).wait();
  for (const weft::detail::Edge& edge : edges) pass.add_root(edge);
  pass.advance().wait();
  return gradients;
}

DTensor to_local(const Worker& worker, const DTensor& tensor) {
  const Shape& shape = tensor.to_local().shape();
  return on_other_mesh(tensor, worker.own_mesh(), shape, Layout::replicated(shape.size()));
}

DTensor from_local(const DTensor& local, const DeviceMesh& mesh, const std::vector<Placement>& placements,
                   const std::optional<Shape>& shape) {
  check(local.mesh().size() == 1, "rpc::from_local: the tensor is on the mesh {} already; use redistribute.",
        to_string(local.mesh().shape()));
  const DTensor placed = DTensor::from_local(local.to_local(), mesh, placements, shape);
  return on_other_mesh(local, mesh, placed.shape(), placed.layout());
}

}  // namespace weft::rpc
