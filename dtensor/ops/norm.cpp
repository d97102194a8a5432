#include "weft/dtensor/ops/norm.h"

#include "weft/dtensor/op.h"
#include "weft/runtime/error.h"

namespace weft {
namespace {

struct Norm {
  bool centred;
  DTensor weight, bias;
  float epsilon;

  const char* name() const { return centred ? "layer_norm" : "rms_norm"; }
};

/// Normalises `total`. If there are `terms`, the same kernel first fills it with their sum.
DTensor normalise(const Norm& norm, const DTensor& total, const std::array<Tensor, 2>& terms = {}) {
  const Shape& run = norm.weight.shape();
  check(total.ndim() > 0 && run.size() == 1 && run[0] > 0 && total.shape().back() % run[0] == 0,
        "{}: a weight of shape {} doesn't divide the rows of {}.", norm.name(), to_string(run),
        to_string(total.shape()));
  const int64_t width = run[0], heads = total.shape().back() / width;
  OpCall op(
      norm.name(),
      {.factors = "... h, d, d -> ... h", .whole = heads == 1 ? "hd" : "d", .blocks = {{'h', heads}}, .optional = {2}},
      {total, norm.weight, norm.bias});
  const Tensor x = op.input(0), w = op.input(1), out = op.output(0, op.common_type({0, 1, 2}));
  const Tensor inverse_rms = Tensor::empty(op.mesh().device(), {x.rows(), x.cols() / width}, DType::f32);
  const Tensor means = norm.centred ? Tensor::empty(op.mesh().device(), inverse_rms.shape(), DType::f32) : Tensor{};
  emit_kernel(op.mesh(), norm.name(), &Kernels::layer_norm,
              {terms[0] ? terms[0] : x, terms[1], w, op.input(2), write_to(terms[0] ? x : Tensor{}), write_to(out),
               write_to(means), write_to(inverse_rms)},
              NormOptions{norm.epsilon});
  return op.finish([x, w, means, inverse_rms, heads](OpBackward& back) {
    const Tensor& grad = back.grad();
    emit_kernel(back.mesh(), means ? "layer_norm.backward" : "rms_norm.backward", &Kernels::layer_norm_backward,
                {grad, x, w, means, inverse_rms, back.into(0), back.into(1)});
    if (!back.needs(2)) return;
    emit_sum(back.mesh(), heads == 1 ? grad : contiguous(back.mesh(), grad).reshape({inverse_rms.size(), w.size()}),
             back.into(2));
  })[0];
}

std::array<DTensor, 2> add_and_normalise(const Norm& norm, const DTensor& x, const DTensor& branch) {
  // Two entries on the tape and one kernel. With whole rows, the norm takes the sum in the layout that it has.
  OpCall add(std::string("add_") + norm.name(), {.factors = "... d, ... d -> ... d", .whole = "d"}, {x, branch});
  add.output(0, add.common_type({0, 1}));
  const DTensor total = add.finish([](OpBackward& back) {
    back.pass(0, back.grad());
    back.pass(1, back.grad());
  })[0];
  return {normalise(norm, total, {add.input(0), add.input(1)}), total};
}

}  // namespace

DTensor rms_norm(const DTensor& x, const DTensor& weight, float epsilon) {
  return normalise({false, weight, {}, epsilon}, x);
}

DTensor layer_norm(const DTensor& x, const DTensor& weight, const DTensor& bias, float epsilon) {
  return normalise({true, weight, bias, epsilon}, x);
}

std::array<DTensor, 2> add_rms_norm(const DTensor& x, const DTensor& branch, const DTensor& weight, float epsilon) {
  return add_and_normalise({false, weight, {}, epsilon}, x, branch);
}

std::array<DTensor, 2> add_layer_norm(const DTensor& x, const DTensor& branch, const DTensor& weight,
                                      const DTensor& bias, float epsilon) {
  return add_and_normalise({true, weight, bias, epsilon}, x, branch);
}

}  // namespace weft
