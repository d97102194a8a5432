#include "weft/dtensor/ops/functions.h"

#include <cmath>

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
  const auto low = static_cast<float>(min.value_or(-INFINITY).value);
  const auto high = static_cast<float>(max.value_or(INFINITY).value);
  check(!std::isnan(low) && !std::isnan(high), "clamp: the bounds are {} and {}, but neither may be NaN.", low, high);
  OpCall op("clamp", {"... -> ..."}, {x});
  for (const float bound : {low, high}) op.note_constant(bound);
  const Tensor in = op.input(0);
  emit_map(op.mesh(), "clamp", formulas::Clamp{low, high}, {in, write_to(op.output(0, float_type_for(x)))});
  return op.finish([=](OpBackward& back) {
    emit_map(back.mesh(), "clamp.backward", formulas::ClampBackward{low, high}, {back.grad(), in, back.into(0)});
  })[0];
}

}  // namespace weft
