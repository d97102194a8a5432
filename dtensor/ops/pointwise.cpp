#include "weft/dtensor/ops/pointwise.h"

#include <algorithm>
#include <cmath>

#include "weft/dtensor/op.h"
#include "weft/dtensor/ops/dimensions.h"
#include "weft/dtensor/ops/elementwise.h"
#include "weft/runtime/error.h"

namespace weft::detail {
namespace {

/// What the backward pass needs for one input.
struct InputGradient {
  Formula formula;
  std::vector<Broadcast> saved;  ///< The arguments that the formula reads.
  DimMask dims;                  ///< Those along which the input was repeated.

  void emit(OpBackward& back, const char* name, size_t input) const {
    const DeviceMesh& mesh = back.mesh();
    const bool was_repeated = std::ranges::count(dims, true) > 0;
    Tensor grad = back.grad();
    if (!std::holds_alternative<formulas::Identity>(formula)) {
      std::vector<Broadcast> operands{{grad}};
      operands.insert(operands.end(), saved.begin(), saved.end());
      if (!was_repeated) return emit_broadcast_map(mesh, name, formula, operands, back.into(input));
      grad = Tensor::empty(mesh.device(), grad.shape(), DType::f32);
      emit_broadcast_map(mesh, name, formula, operands, write_to(grad));
    }
    was_repeated ? emit_sum_over(mesh, grad, dims, back.into(input)) : back.pass(input, grad);
  }
};

Sharding pointwise_sharding(const Pointwise& op, const std::vector<DTensor>& inputs, const Shape& shape) {
  Signature signature{.linear = op.linear};
  const bool repeats = std::ranges::any_of(inputs, [&](const DTensor& x) { return x.shape() != shape; });
  const auto letters = [&](const Shape& own) {
    return repeats ? dim_letters(op.name, shape.size(), repeated_dims(own, shape)).substr(shape.size() - own.size())
                   : "...";
  };
  for (size_t i = 0; i < inputs.size(); ++i) {
    signature.factors += (i > 0 ? ", " : "") + letters(inputs[i].shape());
    // An input that is not repeated is the largest, so it is the one that stays where it is.
    if (inputs[i].shape() == shape) signature.weights.push_back(i);
  }
  signature.factors += " -> " + letters(shape);
  Sharding sharding = propagate(op.name, signature, inputs);
  sharding.is_product = op.is_product;
  return sharding;
}

}  // namespace

DTensor apply_pointwise(const Pointwise& op, const std::vector<TensorOrNumber>& arguments, DType number_type,
                        DType result_type) {
  std::vector<DTensor> inputs;
  Shape shape;
  for (const TensorOrNumber& argument : arguments) {
    if (argument.number) continue;
    inputs.push_back(argument.tensor);
    shape = broadcast_shapes(op.name, shape, argument.tensor.shape());
  }
  check(!inputs.empty(), "{}: at least one of its arguments must be a tensor.", op.name);
  OpCall call(op.name, pointwise_sharding(op, inputs, shape), inputs);
  const DeviceMesh& mesh = call.mesh();

  std::vector<Broadcast> operands;
  size_t next_input = 0;
  for (const auto& [tensor, number, site] : arguments) {
    operands.push_back({number ? Tensor::empty(mesh.device(), {}, number_type) : call.input(next_input++),
                        repeated_dims(number ? Shape{} : tensor.shape(), shape)});
    if (!number) continue;
    call.note_constant(number->value);
    emit_fill(mesh, op.name, *number, operands.back().tensor);
  }
  emit_broadcast_map(mesh, op.name, op.formula, operands, write_to(call.output(0, result_type)));
  if (op.derivatives.empty()) return call.finish()[0];

  std::vector<InputGradient> gradients;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].number) continue;
    gradients.push_back({op.derivatives[i].formula, {}, operands[i].dims});
    if (!arguments[i].tensor.requires_grad()) continue;
    for (const size_t read : op.derivatives[i].reads) gradients.back().saved.push_back(operands[read]);
  }
  return call.finish([name = op.backward_name, gradients](OpBackward& back) {
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (back.needs(i)) gradients[i].emit(back, name, i);
    }
  })[0];
}

DType promoted_type(const char* op, const TensorOrNumber& a, const TensorOrNumber& b) {
  const auto priority = [](const TensorOrNumber& x) {
    return std::pair{is_floating_point(x.dtype()), x.number ? 0 : x.tensor.ndim() == 0 ? 1 : 2};
  };
  check(priority(a) != priority(b) || a.dtype() == b.dtype(), "{}: its inputs are {} and {}; cast one of them.", op,
        name_of(a.dtype()), name_of(b.dtype()));
  return (priority(a) < priority(b) ? b : a).dtype();
}

TensorOrNumber cast_argument(const TensorOrNumber& x, DType dtype) { return x.number ? x : cast(x.tensor, dtype); }

void emit_fill(const DeviceMesh& mesh, const char* op, Number value, const Tensor& out) {
  if (is_floating_point(out.dtype())) {
    return emit_map(mesh, "fill", formulas::Fill{static_cast<float>(value.value)}, {write_to(out)});
  }
  check(INT32_MIN <= value.value && value.value <= INT32_MAX, "{}: an i32 can't hold the number {}; use f32.", op,
        value.value);
  emit_kernel(mesh, "fill", &Kernels::arange, {write_to(out)}, {std::trunc(value.value), 0});
}

}  // namespace weft::detail
