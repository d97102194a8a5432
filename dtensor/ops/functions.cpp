#include "weft/dtensor/ops/functions.h"

#include <cmath>
#include <limits>

#include "weft/dtensor/op.h"
#include "weft/dtensor/ops/elementwise.h"
#include "weft/dtensor/ops/pointwise.h"
#include "weft/runtime/error.h"

namespace weft {

using namespace detail;

namespace {

/// `reads` orders the arguments for the gradient of `a`.
DTensor extremum(const char* name, const char* backward_name, formulas::Binary::Kind of_floats,
                 formulas::Binary::Kind of_integers, const std::vector<size_t>& reads, const TensorOrNumber& a,
                 const TensorOrNumber& b) {
  const DType dtype = promoted_type(name, a, b);
  const Pointwise op{name,
                     formulas::Binary{dtype == DType::i32 ? of_integers : of_floats},
                     backward_name,
                     {{formulas::MaximumBackward{}, reads}, {formulas::MaximumBackward{}, {reads[1], reads[0]}}}};
  return apply_pointwise(op, {cast_argument(a, dtype), cast_argument(b, dtype)}, dtype, dtype);
}

/// The float next to `x` in the given direction. It skips denormal numbers, which the CPU's kernels take for zero.
float next_normal(float x, float direction) {
  return x == 0 ? std::copysign(std::numeric_limits<float>::min(), direction) : std::nextafter(x, direction);
}

}  // namespace

DTensor detail::apply_function(formulas::Function::Kind kind, const char* name, const char* backward_name,
                               const DTensor& x) {
  using Kind = formulas::Function::Kind;
  if (x.dtype() == DType::i32) {
    if (kind == Kind::abs) return maximum(x, -x);
    if (kind == Kind::relu) return maximum(x, 0);
    if (kind == Kind::sign) return clamp(x, -1, 1);
  }
  const Pointwise op{name, formulas::Function{kind}, backward_name, {{formulas::FunctionBackward{kind}, {0}}}};
  return apply_pointwise(op, {x}, DType::f32, float_type_for(x));
}

DTensor maximum(const TensorOrNumber& a, const TensorOrNumber& b) {
  using Kind = formulas::Binary::Kind;
  return extremum("maximum", "maximum.backward", Kind::maximum, Kind::integer_maximum, {0, 1}, a, b);
}

DTensor minimum(const TensorOrNumber& a, const TensorOrNumber& b) {
  using Kind = formulas::Binary::Kind;
  return extremum("minimum", "minimum.backward", Kind::minimum, Kind::integer_minimum, {1, 0}, a, b);
}

DTensor clamp(const OpArgument& x, std::optional<Number> min, std::optional<Number> max) {
  check(min || max, "clamp: it needs a lower bound, an upper bound or both.");
  if (x.dtype() == DType::i32 && min.value_or(0).is_integer && max.value_or(0).is_integer) {
    const DTensor raised = min ? maximum(x, *min) : DTensor(x);
    return max ? minimum(raised, *max) : raised;
  }
  OpCall op("clamp", {"... -> ..."}, {x});
  const auto take_bound = [&](std::optional<Number> bound, float none) {
    const auto value = static_cast<float>(bound.value_or(none).value);
    check(!std::isnan(value), "clamp: a bound is NaN; pass {{}} to leave one out.");
    op.note_constant(value);
    return x.dtype() == DType::bf16 ? to_float(to_bfloat16(value)) : value;
  };
  const float low = take_bound(min, -INFINITY), high = take_bound(max, INFINITY);
  const formulas::ClampBackward inside{min ? next_normal(low, INFINITY) : low,
                                       max ? next_normal(high, -INFINITY) : high};
  const Tensor in = op.input(0);
  emit_map(op.mesh(), "clamp", formulas::Clamp{low, high}, {in, write_to(op.output(0, float_type_for(x)))});
  return op.finish(
      [=](OpBackward& back) { emit_map(back.mesh(), "clamp.backward", inside, {back.grad(), in, back.into(0)}); })[0];
}

}  // namespace weft
