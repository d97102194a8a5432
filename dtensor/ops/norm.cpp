#include "weft/dtensor/ops/norm.h"

#include "weft/dtensor/op.h"
#include "weft/runtime/error.h"

namespace weft {
namespace {

struct Norm {
  bool centred;
  DTensor weight, bias;
  NormOptions options;

  const char* name() const { return centred ? "layer_norm" : "rms_norm"; }
};

/// Normalises x, or with a `branch` x + branch, which is then the second output.
std::vector<DTensor> normalise(const Norm& norm, const DTensor& x, const DTensor& branch = {}) {
  enum Input : size_t { kX, kWeight, kBias, kBranch };
  enum Output : size_t { kNormed, kTotal };
  const Shape& run = norm.weight.shape();
  check(x.ndim() > 0 && run.size() == 1 && run[0] > 0 && x.shape().back() % run[0] == 0,
        "{}: a weight of shape {} doesn't divide the rows of {}.", norm.name(), to_string(run),
        detail::describe_shape(x));
  if (branch && branch.shape() != x.shape()) {
    fail("add_{}: x is {}, but the branch is {}.", norm.name(), detail::describe_shape(x),
         detail::describe_shape(branch));
  }
  const int64_t width = run[0], heads = x.shape().back() / width;
  const bool adds = static_cast<bool>(branch);
  OpCall op(adds ? std::string("add_") + norm.name() : norm.name(),
            {.factors = adds ? "... h, d, d, ... h -> ... h, ... h" : "... h, d, d, ... h -> ... h",
             .whole = heads == 1 ? "hd" : "d",
             .blocks = {{'h', heads}},
             .optional = {kBias, kBranch}},
            {x, norm.weight, norm.bias, branch});
  const DType dtype = op.common_type({kX, kWeight, kBias, kBranch});
  const Tensor weight = op.input(kWeight), total = adds ? op.output(kTotal, dtype) : op.input(kX);
  const Tensor inverse_rms = Tensor::empty(op.mesh().device(), {total.rows(), total.cols() / width}, DType::f32);
  const Tensor means = norm.centred ? Tensor::empty(op.mesh().device(), inverse_rms.shape(), DType::f32) : Tensor{};
  emit_kernel(op.mesh(), norm.name(), &Kernels::layer_norm,
              {.x = op.input(kX),
               .residual = op.input(kBranch),
               .weight = weight,
               .bias = op.input(kBias),
               .total = write_to(adds ? total : Tensor{}),
               .out = write_to(op.output(kNormed, dtype)),
               .means = write_to(means),
               .inverse_rms = write_to(inverse_rms)},
              norm.options);

  return op.finish([total, weight, means, inverse_rms, heads, adds, options = norm.options](OpBackward& back) {
    const bool passes_on = adds && (back.needs(kX) || back.needs(kBranch));
    const auto pass_total = [&] {
      if (!passes_on) return;
      for (const Input input : {kX, kBranch}) back.pass(input, back.grad(kTotal));
    };
    if (!back.has_grad(kNormed)) return pass_total();
    const Tensor& grad = back.grad(kNormed);
    emit_kernel(back.mesh(), means ? "layer_norm.backward" : "rms_norm.backward", &Kernels::layer_norm_backward,
                {.grad_out = grad,
                 .x = total,
                 .weight = weight,
                 .means = means,
                 .inverse_rms = inverse_rms,
                 .grad_x = passes_on ? back.into_output(kTotal) : back.into(kX),
                 .grad_weight = back.into(kWeight)},
                options);
    if (back.needs(kBias)) {
      emit_sum(back.mesh(),
               heads == 1 ? grad : contiguous(back.mesh(), grad).reshape({inverse_rms.size(), weight.size()}),
               back.into(kBias));
    }
    pass_total();
  });
}

std::array<DTensor, 2> add_and_normalise(const Norm& norm, const DTensor& x, const DTensor& branch) {
  check(static_cast<bool>(branch), "add_{}: the branch is a null DTensor.", norm.name());
  const std::vector<DTensor> outputs = normalise(norm, x, branch);
  return {outputs[0], outputs[1]};
}

}  // namespace

DTensor rms_norm(const OpArgument& x, const DTensor& weight, float epsilon, float offset) {
  return normalise({false, weight, {}, {epsilon, offset}}, x)[0];
}

DTensor layer_norm(const OpArgument& x, const DTensor& weight, const DTensor& bias, float epsilon) {
  return normalise({true, weight, bias, {epsilon}}, x)[0];
}

std::array<DTensor, 2> add_rms_norm(const OpArgument& x, const DTensor& branch, const DTensor& weight, float epsilon,
                                    float offset) {
  return add_and_normalise({false, weight, {}, {epsilon, offset}}, x, branch);
}

std::array<DTensor, 2> add_layer_norm(const OpArgument& x, const DTensor& branch, const DTensor& weight,
                                      const DTensor& bias, float epsilon) {
  return add_and_normalise({true, weight, bias, {epsilon}}, x, branch);
}

}  // namespace weft
