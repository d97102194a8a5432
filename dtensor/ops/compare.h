#pragma once

#include "weft/dtensor/ops/number.h"

namespace weft {

/// The result of a comparison: an i32 tensor that is 1 where it holds and 0 elsewhere. Any op takes it as a DTensor.
class Condition : public DTensor {
 public:
  explicit Condition(DTensor tensor) : DTensor(std::move(tensor)) {}

  /// A DTensor converts to whether it is null, which `if (a < b)` and `a < b && b < c` would silently test. Write
  /// `(a < b).item() != 0` and `(a < b) & (b < c)`.
  explicit operator bool() const = delete;
};

/// They broadcast and mix types as `+` does, and compare integers exactly. Only `!=` holds for NaN.
Condition operator<(const TensorOrNumber& a, const TensorOrNumber& b);
Condition operator<=(const TensorOrNumber& a, const TensorOrNumber& b);
Condition operator==(const TensorOrNumber& a, const TensorOrNumber& b);
Condition operator!=(const TensorOrNumber& a, const TensorOrNumber& b);
inline Condition operator>(const TensorOrNumber& a, const TensorOrNumber& b) { return b < a; }
inline Condition operator>=(const TensorOrNumber& a, const TensorOrNumber& b) { return b <= a; }

/// An element of any type is true unless it is 0.
Condition logical_and(const OpArgument& a, const DTensor& b);
Condition logical_or(const OpArgument& a, const DTensor& b);
inline Condition logical_not(const DTensor& x) { return x == 0; }
/// The same, as they are for PyTorch's bool tensors. They are not bitwise.
inline Condition operator&(const DTensor& a, const DTensor& b) { return logical_and(a, b); }
inline Condition operator|(const DTensor& a, const DTensor& b) { return logical_or(a, b); }
inline Condition operator~(const DTensor& x) { return logical_not(x); }

/// `a` where the i32 `condition` is not 0, and `b` elsewhere. All three broadcast. The side that is not chosen has no
/// effect, even if it is NaN, and gets a gradient of zero.
DTensor where(const OpArgument& condition, const TensorOrNumber& a, const TensorOrNumber& b);

}  // namespace weft
