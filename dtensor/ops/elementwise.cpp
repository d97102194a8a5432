#include "weft/dtensor/ops/elementwise.h"

#include <array>

#include "weft/dtensor/op.h"
#include "weft/dtensor/ops/dimensions.h"
#include "weft/runtime/error.h"

namespace weft {

using namespace detail;

namespace {

/// An input's gradient, as a formula of the result's gradient and then of the inputs in `reads`.
struct Derivative {
  Formula formula = formulas::Identity{};
  std::vector<size_t> reads;
};

struct Arithmetic {
  const char* name;
  const char* backward_name;
  Formula formula;
  std::array<Derivative, 2> derivatives;
};

/// `saved` are the inputs that the derivative reads, and `dims` those along which input `index` was repeated.
void emit_derivative(OpBackward& back, const Arithmetic& arithmetic, size_t index, std::vector<Broadcast> saved,
                     const DimMask& dims, bool broadcast) {
  const Formula& formula = arithmetic.derivatives[index].formula;
  const DeviceMesh& mesh = back.mesh();
  Tensor grad = back.grad();
  if (!std::holds_alternative<formulas::Identity>(formula)) {
    saved.insert(saved.begin(), Broadcast{grad});
    if (!broadcast) return emit_broadcast_map(mesh, arithmetic.backward_name, formula, saved, back.into(index));
    grad = Tensor::empty(mesh.device(), grad.shape(), DType::f32);
    emit_broadcast_map(mesh, arithmetic.backward_name, formula, saved, write_to(grad));
  }
  broadcast ? emit_sum_over(mesh, grad, dims, back.into(index)) : back.pass(index, grad);
}

DTensor combine(const Arithmetic& arithmetic, const DTensor& a, const DTensor& b) {
  const char* const name = arithmetic.name;
  const Shape shape = broadcast_shapes(name, a.shape(), b.shape());
  const std::array dims{repeated_dims(a.shape(), shape), repeated_dims(b.shape(), shape)};
  const auto letters = [&](const DTensor& x, const DimMask& blank) {
    return dim_letters(name, shape.size(), blank).substr(shape.size() - x.ndim());
  };
  // The operand that is not repeated is the larger, so it is the one that stays where it is.
  const std::array broadcast{a.shape() != shape, b.shape() != shape};
  Sharding sharding =
      propagate(name,
                {.factors = letters(a, dims[0]) + ", " + letters(b, dims[1]) + " -> " + dim_letters(name, shape.size()),
                 .weights = {broadcast[0] && !broadcast[1] ? 1U : 0U},
                 .linear = std::holds_alternative<formulas::Add>(arithmetic.formula)},
                std::vector{a, b});
  sharding.is_product = std::holds_alternative<formulas::Multiply>(arithmetic.formula);
  OpCall op(name, std::move(sharding), {a, b});
  const std::array types{op.common_type({0}), op.common_type({1})};
  const DType dtype = (a.ndim() == 0) == (b.ndim() == 0) ? op.common_type({0, 1}) : types[a.ndim() == 0 ? 1 : 0];
  const std::vector<Broadcast> inputs{{op.input(0), dims[0]}, {op.input(1), dims[1]}};
  emit_broadcast_map(op.mesh(), name, arithmetic.formula, inputs, write_to(op.output(0, dtype)));

  std::array<std::vector<Broadcast>, 2> saved;
  for (const size_t i : {0, 1}) {
    if (!(i == 0 ? a : b).requires_grad()) continue;
    for (const size_t read : arithmetic.derivatives[i].reads) saved[i].push_back(inputs[read]);
  }
  return op.finish([arithmetic, saved, dims, broadcast](OpBackward& back) {
    for (const size_t i : {0, 1}) {
      if (back.needs(i)) emit_derivative(back, arithmetic, i, saved[i], dims[i], broadcast[i]);
    }
  })[0];
}

}  // namespace

DTensor operator+(const DTensor& a, const DTensor& b) {
  return combine({"add", "add.backward", formulas::Add{}}, a, b);
}

DTensor operator-(const DTensor& a, const DTensor& b) {
  return combine({"subtract", "subtract.backward", formulas::Add{-1}, {Derivative{}, {formulas::Affine{-1}}}}, a, b);
}

DTensor operator*(const DTensor& a, const DTensor& b) {
  const formulas::Multiply times;
  return combine({"multiply", "multiply.backward", times, {Derivative{times, {1}}, {times, {0}}}}, a, b);
}

DTensor operator/(const DTensor& a, const DTensor& b) {
  const formulas::Divide over;
  return combine({"divide", "divide.backward", over, {Derivative{over, {1}}, {formulas::DivideBackward{}, {0, 1}}}}, a,
                 b);
}

DTensor affine(const DTensor& x, float scale, float shift) {
  OpCall op("affine", {.factors = "... -> ...", .linear = shift == 0}, {x});
  for (const float constant : {scale, shift}) op.note_constant(constant);
  emit_map(op.mesh(), "affine", formulas::Affine{scale, shift},
           {op.input(0), write_to(op.output(0, op.common_type({0})))});
  return op.finish([scale](OpBackward& back) {
    emit_map(back.mesh(), "affine.backward", formulas::Affine{scale}, {back.grad(), back.into(0)});
  })[0];
}

DTensor scalar(const DeviceMesh& mesh, float value) {
  const Tensor local = Tensor::empty(mesh.device(), {}, DType::f32);
  emit_map(mesh, "fill", formulas::Fill{value}, {write_to(local)});
  DTensor result(local, mesh, {}, {});
  if (OpObserver* observer = mesh.device().recorder().op_observer()) observer->observe_scalar(result, value);
  return result;
}

DTensor cast(const DTensor& x, DType dtype) {
  if (x.dtype() == dtype) return x;
  check(dtype != DType::i32 && (x.dtype() != DType::i32 || x.ndim() == 0),
        "cast: it converts between f32 and bf16 only, or an i32 with no dimensions to either.");
  OpCall op("cast", {.factors = "... -> ...", .linear = dtype == DType::f32}, {x});
  emit_copy(op.mesh(), op.input(0), write_to(op.output(0, dtype)));
  return op.finish([](OpBackward& back) { back.pass(0, back.grad()); })[0];
}

}  // namespace weft
