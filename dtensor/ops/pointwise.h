#pragma once

#include <vector>

#include "weft/dtensor/emit.h"
#include "weft/dtensor/ops/number.h"

// What all elementwise ops share: broadcasting, the choice of a type, the sharding rule and the backward pass.

namespace weft::detail {

/// An argument's gradient, as a formula of the result's gradient and then of the arguments in `reads`.
struct Derivative {
  Formula formula = formulas::Identity{};
  std::vector<size_t> reads;
};

struct Pointwise {
  const char* name;
  Formula formula;
  const char* backward_name = nullptr;
  std::vector<Derivative> derivatives;  ///< One for each argument, or none if the op has no gradient.
  bool linear = false;                  ///< As in a Signature.
  bool is_product = false;              ///< As in a Sharding.
};

/// Applies `op` to the broadcast `arguments`, whose numbers take `number_type`, and gives a tensor of `result_type`.
DTensor apply_pointwise(const Pointwise& op, const std::vector<TensorOrNumber>& arguments, DType number_type,
                        DType result_type);

/// The type of an op on a and b, by PyTorch's rules. A float wins over an integer, a tensor with dimensions over one
/// without, and a tensor over a number. Where that leaves f32 against bf16, it is an Error.
DType promoted_type(const char* op, const TensorOrNumber& a, const TensorOrNumber& b);

/// `x` in the given type. A number stays as it is.
TensorOrNumber cast_argument(const TensorOrNumber& x, DType dtype);

/// The type of a function of `x` whose values are not whole numbers.
inline DType float_type_for(const DTensor& x) { return is_floating_point(x.dtype()) ? x.dtype() : DType::f32; }

/// Fills `out` with `value`, exactly if it is an i32. An i32 that can't hold the value is an Error that names `op`.
void emit_fill(const DeviceMesh& mesh, const char* op, Number value, const Tensor& out);

}  // namespace weft::detail
