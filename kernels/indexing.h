#pragma once

#include "weft/kernels/kernels.h"

// The arithmetic of the kernels that find or follow indices, written once for every back end.

namespace weft::formulas {

/// An integer that is ordered as the floats are. The two zeros are equal, and every NaN is above infinity.
WEFT_HOST_DEVICE inline int32_t key_of(float x) {
  const int32_t bits = bits_of(x), magnitude = bits & INT32_MAX;
  return magnitude > 0x7f800000 ? INT32_MAX : bits < 0 ? -magnitude : magnitude;
}
WEFT_HOST_DEVICE inline int32_t key_of(BFloat16 x) { return key_of(to_float(x)); }
WEFT_HOST_DEVICE inline int32_t key_of(int32_t x) { return x; }

/// A key and its index as one number, which is larger for a larger key, and then for a lower index.
struct Candidate {
  /// Below every real candidate.
  static constexpr int64_t kNone = INT64_MIN;

  WEFT_HOST_DEVICE static int64_t of(int32_t key, int64_t index) {
    return key * (int64_t{1} << 32) + (INT32_MAX - index);
  }
  WEFT_HOST_DEVICE static int32_t key(int64_t candidate) { return static_cast<int32_t>(candidate >> 32); }
  WEFT_HOST_DEVICE static int32_t index(int64_t candidate) { return INT32_MAX - static_cast<int32_t>(candidate); }
};

/// Writes one place of the results of Kernels::topk.
WEFT_HOST_DEVICE inline void store_candidate(const TopkOperands<>& args, int64_t row, int64_t col, int64_t candidate) {
  args.indices.row<int32_t>(row)[col] = Candidate::index(candidate);
  if (args.keys) args.keys.row<int32_t>(row)[col] = Candidate::key(candidate);
}

/// Calls body(T{}), where T is the element type of `dtype`.
template <class Body>
void with_element_type(DType dtype, const Body& body) {
  switch (dtype) {
    case DType::f32: return body(float{});
    case DType::bf16: return body(BFloat16{});
    case DType::i32: return body(int32_t{});
  }
}

/// An element in the type that sums of it have. Integers are unsigned, so that their sums wrap around.
WEFT_HOST_DEVICE inline float as_term(float x) { return x; }
WEFT_HOST_DEVICE inline float as_term(BFloat16 x) { return to_float(x); }
WEFT_HOST_DEVICE inline uint32_t as_term(int32_t x) { return x; }

}  // namespace weft::formulas
