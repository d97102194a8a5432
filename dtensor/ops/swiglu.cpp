#include "weft/dtensor/ops/swiglu.h"

#include "weft/dtensor/op.h"

namespace weft::detail {
namespace {

/// Lets a linear layer that takes the result run SwiGLU's backward pass as the epilogue of its input gradient's GEMM.
/// That pass is linear in the gradient, so any other consumers still go through the op's own backward function.
void offer_backward_epilogue(const OpCall& op, Node& node) {
  const Tensor gate = op.input(0), up = op.input(1);
  const auto takes_own_type = [&](const Edge& input) { return input && input.gradient().dtype() == gate.dtype(); };
  if (!takes_own_type(node.inputs[0]) || !takes_own_type(node.inputs[1])) return;

  node.outputs[0].offer_epilogue(
      [&node, mesh = op.mesh(), sharding = op.sharding(), gate, up](const Layout& layout) -> Gradient::ProductSink {
        if (layout != sharding.outputs[0].gradient) return nullptr;
        OpBackward back(mesh, sharding, node);
        const Tensor grad_gate = back.scratch(0, gate.dtype()), grad_up = back.scratch(1, gate.dtype());
        return [=](const Tensor& grad_out, const Tensor& weight, Rows rows) {
          emit_kernel(mesh, gemm_label("linear.grad_input+swiglu.backward", rows_of(gate, rows).size(), weight.rows()),
                      &Kernels::linear_swiglu_backward,
                      {.grad_out = grad_out,
                       .weight = weight,
                       .gate = rows_of(gate, rows),
                       .up = rows_of(up, rows),
                       .grad_gate = write_to(rows_of(grad_gate, rows)),
                       .grad_up = write_to(rows_of(grad_up, rows))});
        };
      });
}

}  // namespace

DTensor finish_swiglu(const DTensor& gate, const DTensor& up, const Tensor& computed) {
  OpCall op("swiglu", {"..., ... -> ..."}, {gate, up});
  const Tensor g = op.input(0), u = op.input(1);
  if (computed) {
    op.set_output(0, computed);
  } else {
    emit_map(op.mesh(), "swiglu", formulas::SwiGlu{}, {g, u, write_to(op.output(0, op.common_type({0, 1})))});
  }
  DTensor result = op.finish([g, u](OpBackward& back) {
    const Tensor grad_gate = back.scratch(0, g.dtype());
    emit_map(back.mesh(), "swiglu.backward", formulas::SwiGluBackward{},
             {back.grad(), g, u, write_to(grad_gate), back.into(1)});
    back.pass(0, grad_gate);
  })[0];
  if (result.requires_grad() && op.mesh().device().recorder().options().fuse) {
    offer_backward_epilogue(op, *result.edge().node);
  }
  return result;
}

}  // namespace weft::detail
