#include "weft/tp/linear.h"

#include "weft/dtensor/ops/local_linear.h"
#include "weft/runtime/rematerializer.h"
#include "weft/tp/ring.h"

namespace weft {

using namespace detail;

namespace {

/// Adds the gradient of the gathered x to that of x itself, in `layout`. This layer made the gather, so it is the last
/// of its consumers to run backward, and what the others have left in `gathered` is reduced along with its own part.
void reduce_input_gradient(const Ring& ring, const LocalLinear& local, const LinearGradients& grads,
                           const DeviceMesh& mesh, Gradient& gathered, const Layout& partial, Gradient& source,
                           const Layout& layout) {
  const Tensor others = gathered.empty() ? Tensor{} : gathered.take(partial);
  source.add(layout, ring.reduce_scatter(local.x().dtype(), [&](Range rows, const Tensor& out) {
    if (others) emit_copy(mesh, others.slice(rows), write_to(out));
    local.emit_input_gradient(grads, rows, others ? add_to(out) : write_to(out));
  }));
}

std::vector<DTensor> gather_and_multiply(LinearGroup& group) {
  const DTensor x = group.inputs[0];
  const Sharding::Port& port = group.sharding.inputs[0];
  const auto gather = Ring::find(Hop::Kind::all_gather, x.mesh(), x.shape(), x.layout(), port.layout);
  const DTensor gathered = gather ? x.reserve_gather(port.layout) : DTensor{};
  if (!gathered) return run_whole_linear(group);

  group.inputs[0] = gathered;
  OpCall op("linear", group.sharding, group.inputs);
  const LocalLinear local(op, group);
  local.allocate_outputs(op, group);
  const GemmWeights weights = local.gemm_weights();
  gather->all_gather(x.to_local(), local.x(), [&](Range rows) {
    local.emit_forward(weights, rows, rows_of(op.outputs(), rows), {}, rows_of(group.activation, rows));
  });

  const Layout reduced{x.layout().dims, port.gradient.partial & ~x.layout().sharded()};
  const auto reduction = Ring::find(Hop::Kind::reduce_scatter, x.mesh(), x.shape(), port.gradient, reduced);
  return op.finish([local, reduction, reduced, partial = port.gradient, whole = gathered.edge(),
                    source = x.edge()](OpBackward& back) {
    const LinearGradients grads = local.output_gradients(back);
    // The weights' gradients need x again. Its gather can be prefetched only if it comes before the exchanges below.
    restore(*local.x().buffer());
    if (reduction && source) {
      reduce_input_gradient(*reduction, local, grads, back.mesh(), whole.gradient(), partial, source.gradient(),
                            reduced);
    } else {
      local.input_gradient(back, grads)({});
    }
    local.emit_parameter_gradients(back, grads);
  });
}

DTensor multiply_and_reduce(LinearGroup& group, const DeviceMesh& axis, const Placement& placement) {
  const DeviceMesh& mesh = group.inputs[0].mesh();
  const Sharding::Port partial = group.sharding.outputs[0];
  const Layout reduced = partial.layout.with(axis, {placement}), gradient{reduced.dims};
  const auto reduction = Ring::find(Hop::Kind::reduce_scatter, mesh, partial.shape, partial.layout, reduced);
  const auto gather = Ring::find(Hop::Kind::all_gather, mesh, partial.shape, gradient, partial.gradient);
  if (!reduction || !gather) return run_whole_linear(group)[0].redistribute(reduced);

  group.sharding.outputs[0] = {partial.shape, reduced, gradient, partial.factors};
  OpCall op("linear", group.sharding, group.inputs);
  const LocalLinear local(op, group);
  const GemmWeights weights = local.gemm_weights();
  op.set_output(0, reduction->reduce_scatter(local.x().dtype(), [&](Range rows, const Tensor& out) {
    local.emit_forward(weights, rows, {out});
  }));

  return op.finish([local, gather](OpBackward& back) {
    const Tensor& own = back.grad();
    const LinearGradients grads =
        local.gradients_from({Tensor::empty(own.device(), gather->whole_shape(), own.dtype())});
    gather->all_gather(own, grads.outputs[0], local.input_gradient(back, grads));
    local.emit_parameter_gradients(back, grads);
  })[0];
}

}  // namespace

std::vector<DTensor> column_parallel_linear(const DTensor& x, const std::vector<LinearWeights>& projections,
                                            const LinearEpilogue& epilogue) {
  return run_linear_groups(x, projections, epilogue, gather_and_multiply);
}

DTensor row_parallel_linear(const DTensor& x, const LinearWeights& projection, const DeviceMesh& axis,
                            const Placement& placement, const DTensor& residual) {
  return run_linear_groups(x, {projection}, {.residual = residual}, [&](LinearGroup& group) {
    return std::vector{multiply_and_reduce(group, axis, placement)};
  })[0];
}

}  // namespace weft
