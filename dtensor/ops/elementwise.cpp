#include "weft/dtensor/ops/elementwise.h"

#include <array>

#include "weft/dtensor/op.h"
#include "weft/runtime/error.h"

namespace weft {
namespace {

DTensor affine(const DTensor& x, float scale, float shift) {
  OpCall op("affine", {.factors = "... -> ...", .linear = shift == 0}, {x});
  emit_map(op.mesh(), "affine", formulas::Affine{scale, shift},
           {op.input(0), write_to(op.output(0, op.common_type({0})))});
  return op.finish([scale](OpBackward& back) {
    emit_map(back.mesh(), "affine.backward", formulas::Affine{scale}, {back.grad(), back.into(0)});
  })[0];
}

}  // namespace

DTensor operator+(const DTensor& a, const DTensor& b) {
  const bool is_bias = b.ndim() == 1 && a.ndim() > 1;
  OpCall op("add", {.factors = is_bias ? "... d, d -> ... d" : "..., ... -> ...", .linear = true}, {a, b});
  emit_map(op.mesh(), "add", formulas::Add{},
           {op.input(0), op.input(1), write_to(op.output(0, op.common_type({0, 1})))});
  return op.finish([is_bias](OpBackward& back) {
    back.pass(0, back.grad());
    is_bias ? emit_sum(back.mesh(), back.grad(), back.into(1)) : back.pass(1, back.grad());
  })[0];
}

DTensor operator*(const DTensor& a, const DTensor& b) {
  OpCall op("multiply", {"..., ... -> ..."}, {a, b});
  const std::array factors{op.input(0), op.input(1)};
  emit_map(op.mesh(), "multiply", formulas::Multiply{},
           {factors[0], factors[1], write_to(op.output(0, op.common_type({0, 1})))});
  return op.finish([factors](OpBackward& back) {
    for (const size_t i : {0, 1}) {
      if (!back.needs(i)) continue;
      emit_map(back.mesh(), "multiply.backward", formulas::Multiply{}, {back.grad(), factors[1 - i], back.into(i)});
    }
  })[0];
}

DTensor operator+(const DTensor& x, float shift) { return affine(x, 1, shift); }
DTensor operator*(const DTensor& x, float scale) { return affine(x, scale, 0); }

DTensor cast(const DTensor& x, DType dtype) {
  if (x.dtype() == dtype) return x;
  check(x.dtype() != DType::i32 && dtype != DType::i32, "cast: it converts between f32 and bf16 only.");
  OpCall op("cast", {.factors = "... -> ...", .linear = dtype == DType::f32}, {x});
  emit_copy(op.mesh(), op.input(0), write_to(op.output(0, dtype)));
  return op.finish([](OpBackward& back) { back.pass(0, back.grad()); })[0];
}

DTensor swiglu(const DTensor& gate, const DTensor& up) {
  OpCall op("swiglu", {"..., ... -> ..."}, {gate, up});
  const Tensor g = op.input(0), u = op.input(1);
  emit_map(op.mesh(), "swiglu", formulas::SwiGlu{}, {g, u, write_to(op.output(0, op.common_type({0, 1})))});
  return op.finish([g, u](OpBackward& back) {
    const Tensor grad_gate = back.scratch(0, g.dtype());
    emit_map(back.mesh(), "swiglu.backward", formulas::SwiGluBackward{},
             {back.grad(), g, u, write_to(grad_gate), back.into(1)});
    back.pass(0, grad_gate);
  })[0];
}

}  // namespace weft
