#include "weft/dtensor/ops/compare.h"

#include "weft/dtensor/ops/pointwise.h"
#include "weft/runtime/error.h"

namespace weft {

using namespace detail;

namespace {

using BinaryKind = formulas::Binary::Kind;

Condition compare(const char* name, BinaryKind of_floats, BinaryKind of_integers, const TensorOrNumber& a,
                  const TensorOrNumber& b) {
  const DType dtype = promoted_type(name, a, b);
  return Condition(apply_pointwise({name, formulas::Binary{dtype == DType::i32 ? of_integers : of_floats}},
                                   {cast_argument(a, dtype), cast_argument(b, dtype)}, dtype, DType::i32));
}

Condition connect(const char* name, BinaryKind kind, const DTensor& a, const DTensor& b) {
  const auto truth = [](const DTensor& x) { return x.dtype() == DType::i32 ? x : DTensor(x != 0); };
  return Condition(apply_pointwise({name, formulas::Binary{kind}}, {truth(a), truth(b)}, DType::i32, DType::i32));
}

}  // namespace

Condition operator<(const TensorOrNumber& a, const TensorOrNumber& b) {
  return compare("less", BinaryKind::less, BinaryKind::integer_less, a, b);
}

Condition operator<=(const TensorOrNumber& a, const TensorOrNumber& b) {
  return compare("less_equal", BinaryKind::less_equal, BinaryKind::integer_less_equal, a, b);
}

Condition operator==(const TensorOrNumber& a, const TensorOrNumber& b) {
  return compare("equal", BinaryKind::equal, BinaryKind::integer_equal, a, b);
}

Condition operator!=(const TensorOrNumber& a, const TensorOrNumber& b) {
  return compare("not_equal", BinaryKind::not_equal, BinaryKind::integer_not_equal, a, b);
}

Condition logical_and(const OpArgument& a, const DTensor& b) {
  return connect("logical_and", BinaryKind::integer_and, a, b);
}

Condition logical_or(const OpArgument& a, const DTensor& b) {
  return connect("logical_or", BinaryKind::integer_or, a, b);
}

DTensor where(const OpArgument& condition, const TensorOrNumber& a, const TensorOrNumber& b) {
  check(condition.dtype() == DType::i32, "where: the condition must be i32, not {}; use a comparison, such as x != 0.",
        name_of(condition.dtype()));
  const DType dtype = promoted_type("where", a, b);
  const Pointwise op{
      "where",
      formulas::Select{},
      "where.backward",
      {Derivative{}, {formulas::Binary{BinaryKind::keep_if}, {0}}, {formulas::Binary{BinaryKind::keep_unless}, {0}}}};
  return apply_pointwise(op, {condition, cast_argument(a, dtype), cast_argument(b, dtype)}, dtype, dtype);
}

}  // namespace weft
