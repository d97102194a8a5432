#include "weft/dtensor/ops/elementwise.h"

#include "weft/dtensor/op.h"
#include "weft/dtensor/ops/pointwise.h"

namespace weft {

using namespace detail;

namespace {

/// Applies `op`, with its formula replaced by `exact` if both arguments are integers.
DTensor combine(Pointwise op, formulas::Binary::Kind exact, const TensorOrNumber& a, const TensorOrNumber& b) {
  const DType dtype = promoted_type(op.name, a, b);
  if (dtype == DType::i32) op.formula = formulas::Binary{exact};
  op.linear = op.linear && !a.number && !b.number;
  return apply_pointwise(op, {a, b}, dtype, dtype);
}

/// Whether `x` is a tensor, `y` is a number, and their result is a float, so that `affine` serves.
bool is_affine(const TensorOrNumber& x, const TensorOrNumber& y) {
  return !x.number && y.number && (is_floating_point(x.dtype()) || !y.number->is_integer);
}

float float_of(const TensorOrNumber& x) { return static_cast<float>(x.number->value); }

}  // namespace

DTensor operator+(const TensorOrNumber& a, const TensorOrNumber& b) {
  if (is_affine(a, b)) return affine(a.tensor, 1, float_of(b));
  if (is_affine(b, a)) return affine(b.tensor, 1, float_of(a));
  const Pointwise op{"add", formulas::Add{}, "add.backward", {Derivative{}, Derivative{}}, /*linear=*/true};
  return combine(op, formulas::Binary::Kind::integer_add, a, b);
}

DTensor operator-(const TensorOrNumber& a, const TensorOrNumber& b) {
  if (is_affine(a, b)) return affine(a.tensor, 1, -float_of(b));
  if (is_affine(b, a)) return affine(b.tensor, -1, float_of(a));
  const Pointwise op{
      "subtract", formulas::Add{-1}, "subtract.backward", {Derivative{}, {formulas::Affine{-1}}}, /*linear=*/true};
  return combine(op, formulas::Binary::Kind::integer_subtract, a, b);
}

DTensor operator*(const TensorOrNumber& a, const TensorOrNumber& b) {
  if (is_affine(a, b)) return affine(a.tensor, float_of(b), 0);
  if (is_affine(b, a)) return affine(b.tensor, float_of(a), 0);
  const formulas::Multiply times;
  Pointwise op{"multiply", times, "multiply.backward", {Derivative{times, {1}}, {times, {0}}}};
  op.is_product = true;
  return combine(op, formulas::Binary::Kind::integer_multiply, a, b);
}

DTensor operator/(const TensorOrNumber& a, const TensorOrNumber& b) {
  if (!a.number && b.number) return affine(a.tensor, 1 / float_of(b), 0);
  const formulas::Divide over;
  const Pointwise op{"divide", over, "divide.backward", {Derivative{over, {1}}, {formulas::DivideBackward{}, {0, 1}}}};
  const DType dtype = promoted_type(op.name, a, b);
  return apply_pointwise(op, {a, b}, DType::f32, is_floating_point(dtype) ? dtype : DType::f32);
}

DTensor affine(const OpArgument& x, float scale, float shift) {
  OpCall op("affine", {.factors = "... -> ...", .linear = shift == 0}, {x});
  for (const float constant : {scale, shift}) op.note_constant(constant);
  emit_map(op.mesh(), "affine", formulas::Affine{scale, shift},
           {op.input(0), write_to(op.output(0, float_type_for(x)))});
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

DTensor cast(const OpArgument& x, DType dtype) {
  if (x.dtype() == dtype) return x;
  OpCall op("cast", {.factors = "... -> ...", .linear = dtype == DType::f32}, {x});
  emit_copy(op.mesh(), op.input(0), write_to(op.output(0, dtype)));
  if (dtype == DType::i32) return op.finish()[0];
  return op.finish([](OpBackward& back) { back.pass(0, back.grad()); })[0];
}

}  // namespace weft
