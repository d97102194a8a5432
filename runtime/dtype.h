#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define WEFT_HOST_DEVICE __host__ __device__
#else
#define WEFT_HOST_DEVICE
#endif

namespace weft {

enum class DType : uint8_t { f32, bf16, i32 };

struct DTypeTraits {
  const char* name;
  int64_t size;  ///< In bytes.
  bool floating_point;
};

/// Code that depends on the type switches over it with no default, so that the compiler lists what a new type needs.
WEFT_HOST_DEVICE constexpr DTypeTraits traits_of(DType dtype) {
  switch (dtype) {
    case DType::f32: return {"f32", 4, true};
    case DType::bf16: return {"bf16", 2, true};
    case DType::i32: return {"i32", 4, false};
  }
  __builtin_unreachable();
}

constexpr const char* name_of(DType dtype) { return traits_of(dtype).name; }
WEFT_HOST_DEVICE constexpr int64_t size_of(DType dtype) { return traits_of(dtype).size; }
WEFT_HOST_DEVICE constexpr bool is_floating_point(DType dtype) { return traits_of(dtype).floating_point; }

/// What a linear layer rounds the operands of its products to. int8 is for the CPU, and fp8 for CUDA.
enum class GemmDType : uint8_t { none, int8, fp8 };

constexpr const char* name_of(GemmDType dtype) {
  return dtype == GemmDType::none ? "none" : dtype == GemmDType::int8 ? "int8" : "fp8";
}

template <class Int>
WEFT_HOST_DEVICE constexpr Int ceil_div(Int a, Int b) {
  return (a + b - 1) / b;
}

template <class Int>
WEFT_HOST_DEVICE constexpr Int round_up(Int a, Int multiple) {
  return ceil_div(a, multiple) * multiple;
}

/// The upper half of a float.
struct BFloat16 {
  uint16_t bits;
};

WEFT_HOST_DEVICE inline float to_float(BFloat16 value) {
  const uint32_t bits = uint32_t{value.bits} << 16;
  float result;
  memcpy(&result, &bits, sizeof result);
  return result;
}

/// Rounds to nearest, ties to even; NaN stays NaN.
WEFT_HOST_DEVICE inline BFloat16 to_bfloat16(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  const bool is_nan = (bits & 0x7fffffffU) > 0x7f800000U;
  const uint32_t rounded = is_nan ? bits | 0x400000U : bits + 0x7fffU + ((bits >> 16) & 1U);
  return {static_cast<uint16_t>(rounded >> 16)};
}

}  // namespace weft
