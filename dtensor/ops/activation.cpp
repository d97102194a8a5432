#include "weft/dtensor/ops/activation.h"

#include "weft/dtensor/op.h"
#include "weft/dtensor/ops/dimensions.h"
#include "weft/dtensor/ops/rearrange.h"
#include "weft/dtensor/ops/swiglu.h"

namespace weft {

using namespace detail;

namespace {

DTensor activate(const DTensor& x, const char* name, const Formula& forward, const char* backward_name,
                 const Formula& backward) {
  OpCall op(name, {"... -> ..."}, {x});
  const Tensor in = op.input(0);
  emit_map(op.mesh(), name, forward, {in, write_to(op.output(0, op.common_type({0})))});
  return op.finish(
      [=](OpBackward& back) { emit_map(back.mesh(), backward_name, backward, {back.grad(), in, back.into(0)}); })[0];
}

template <class Cdf>
DTensor gelu_with(const DTensor& x) {
  return activate(x, "gelu", formulas::Gelu<Cdf>{}, "gelu.backward", formulas::GeluBackward<Cdf>{});
}

}  // namespace

DTensor relu(const DTensor& x) {
  return activate(x, "relu", formulas::Relu{}, "relu.backward", formulas::ReluBackward{});
}

DTensor gelu(const DTensor& x, Gelu form) {
  return form == Gelu::tanh ? gelu_with<formulas::TanhCdf>(x) : gelu_with<formulas::NormalCdf>(x);
}

DTensor swiglu(const DTensor& gate, const DTensor& up) { return finish_swiglu(gate, up, {}); }

DTensor softmax(const DTensor& x, int dim) {
  if (dim_index("softmax", dim, x.ndim()) + 1 != x.ndim()) return transpose(softmax(transpose(x, dim, -1)), dim, -1);
  OpCall op("softmax", {.factors = "... d -> ... d", .whole = "d"}, {x});
  const DeviceMesh& mesh = op.mesh();
  const Tensor in = op.input(0), out = op.output(0, op.common_type({0}));
  const Tensor no_targets = Tensor::empty(mesh.device(), {in.rows(), 1}, DType::i32);
  const Tensor statistics = Tensor::empty(mesh.device(), {in.rows(), 3}, DType::f32);
  emit_map(mesh, "fill", formulas::Fill{-1}, {write_to(no_targets)});
  emit_kernel(mesh, "logit_statistics", &Kernels::logit_statistics,
              {.logits = in, .targets = no_targets, .statistics = write_to(statistics)}, VocabularyShard{0, in.cols()});
  emit_map(mesh, "softmax", formulas::Softmax{},
           {in, statistics.columns({0, 1}), statistics.columns({1, 2}), write_to(out)});

  return op.finish([out](OpBackward& back) {
    const Tensor terms = Tensor::empty(out.device(), out.shape(), DType::f32);
    const Tensor expected = Tensor::empty(out.device(), {out.rows(), 1}, DType::f32);
    emit_map(back.mesh(), "multiply", formulas::Multiply{}, {back.grad(), out, write_to(terms)});
    emit_sum(back.mesh(), terms, write_to(expected));
    emit_map(back.mesh(), "softmax.backward", formulas::SoftmaxBackward{}, {back.grad(), out, expected, back.into(0)});
  })[0];
}

}  // namespace weft
