#include "weft/rpc/autograd.h"

#include "weft/rpc/agent.h"
#include "weft/rpc/pass.h"

namespace weft::rpc {

using namespace detail;

namespace {

/// `source`'s memory as a tensor on another mesh. Each rank's gradient flows back as it is.
DTensor on_other_mesh(const DTensor& source, const DeviceMesh& mesh, const Shape& shape, const Layout& layout) {
  using weft::detail::Node;
  weft::detail::Edge edge;
  if (source.requires_grad()) {
    edge.node = std::make_shared<Node>(mesh.device().recorder(), "local tensor", std::vector{source.edge()});
    edge.node->outputs.emplace_back(mesh.root(), shape, source.dtype());
    // The gradient of a partial sum is the same on all ranks.
    edge.node->backward = [from = Layout{layout.dims}, to = Layout{source.layout().dims}](Node& node) {
      node.inputs[0].gradient().add(to, node.outputs[0].take(from));
    };
  }
  return {source.to_local(), mesh, shape, layout, edge};
}

}  // namespace

Gradients& Gradients::operator+=(const Gradients& other) {
  for (RRef<Pass>& part : std::vector(other.parts)) parts.push_back(std::move(part));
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
