#include "weft/dtensor/ops/norm.h"

#include "weft/dtensor/op.h"
#include "weft/runtime/error.h"

namespace weft {
namespace {

/// Normalises `total`. If there are `terms`, the same kernel first fills it with their sum.
DTensor normalise(const DTensor& total, const std::array<Tensor, 2>& terms, const DTensor& weight, float epsilon) {
  check(
      total.ndim() > 0 && weight.ndim() == 1 && weight.shape()[0] > 0 && total.shape().back() % weight.shape()[0] == 0,
      "rms_norm: a weight of shape {} doesn't divide the rows of {}.", to_string(weight.shape()),
      to_string(total.shape()));
  const int64_t width = weight.shape()[0], heads = total.shape().back() / width;
  OpCall op("rms_norm", {.factors = "... h, d -> ... h", .whole = heads == 1 ? "hd" : "d", .blocks = {{'h', heads}}},
            {total, weight});
  const Tensor x = op.input(0), w = op.input(1), out = op.output(0, op.common_type({0, 1}));
  const Tensor inverse_rms = Tensor::empty(op.mesh().device(), {x.rows(), x.cols() / width}, DType::f32);
  emit_kernel(
      op.mesh(), "rms_norm", &Kernels::rms_norm,
      {terms[0] ? terms[0] : x, terms[1], w, write_to(terms[0] ? x : Tensor{}), write_to(out), write_to(inverse_rms)},
      NormOptions{epsilon});
  return op.finish([x, w, inverse_rms](OpBackward& back) {
    emit_kernel(back.mesh(), "rms_norm.backward", &Kernels::rms_norm_backward,
                {back.grad(), x, w, inverse_rms, back.into(0), back.into(1)});
  })[0];
}

}  // namespace

DTensor rms_norm(const DTensor& x, const DTensor& weight, float epsilon) { return normalise(x, {}, weight, epsilon); }

std::array<DTensor, 2> add_rms_norm(const DTensor& x, const DTensor& branch, const DTensor& weight, float epsilon) {
  // Two entries on the tape and one kernel. With whole rows, the norm takes the sum in the layout that it has.
  OpCall add("add_rms_norm", {.factors = "... d, ... d -> ... d", .whole = "d"}, {x, branch});
  add.output(0, add.common_type({0, 1}));
  const DTensor total = add.finish([](OpBackward& back) {
    back.pass(0, back.grad());
    back.pass(1, back.grad());
  })[0];
  return {normalise(total, {add.input(0), add.input(1)}, weight, epsilon), total};
}

}  // namespace weft
