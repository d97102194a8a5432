#include "weft/train/io/convert.h"

#include <bit>
#include <cstring>
#include <utility>

namespace weft::detail {
namespace {

/// IEEE 754 binary16.
struct Half {
  uint16_t bits;
};

float widen(float value) { return value; }
float widen(double value) { return static_cast<float>(value); }
float widen(BFloat16 value) { return to_float(value); }

float widen(Half value) {
  const uint32_t sign = (value.bits & 0x8000U) << 16, magnitude = value.bits & 0x7fffU;
  const auto subnormal = std::bit_cast<uint32_t>(static_cast<float>(static_cast<int32_t>(magnitude)) * 0x1p-24F);
  // The exponent's bias grows from 15 to 127; infinity and NaN need all its bits set.
  const uint32_t normal = (magnitude << 13) + ((magnitude >= 0x7c00U ? 224U : 112U) << 23);
  return std::bit_cast<float>(sign | (magnitude < 0x400U ? subnormal : normal));
}

template <class From, DType kTo>
void convert_elements(const std::byte* from, std::byte* to, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    From stored;
    std::memcpy(&stored, from + i * sizeof stored, sizeof stored);
    const float value = widen(stored);
    if constexpr (kTo == DType::bf16) {
      const uint16_t bits = to_bfloat16(value).bits;
      std::memcpy(to + i * sizeof bits, &bits, sizeof bits);
    } else {
      std::memcpy(to + i * sizeof value, &value, sizeof value);
    }
  }
}

template <int64_t kBytes>
void copy_elements(const std::byte* from, std::byte* to, int64_t count) {
  std::memcpy(to, from, count * kBytes);
}

template <class From>
Conversion conversion_to(DType dtype) {
  switch (dtype) {
    case DType::f32: return convert_elements<From, DType::f32>;
    case DType::bf16: return convert_elements<From, DType::bf16>;
    case DType::i32: return nullptr;
  }
  __builtin_unreachable();
}

}  // namespace

const char* stored_name_of(DType dtype) {
  switch (dtype) {
    case DType::f32: return "F32";
    case DType::bf16: return "BF16";
    case DType::i32: return "I32";
  }
  __builtin_unreachable();
}

std::optional<int64_t> stored_size_of(std::string_view stored) {
  static constexpr std::pair<std::string_view, int64_t> kSizes[] = {
      {"F32", 4}, {"BF16", 2}, {"F16", 2}, {"F64", 8}, {"I8", 1},   {"I16", 2},     {"I32", 4},     {"I64", 8},
      {"U8", 1},  {"U16", 2},  {"U32", 4}, {"U64", 8}, {"BOOL", 1}, {"F8_E4M3", 1}, {"F8_E5M2", 1}, {"F8_E8M0", 1}};
  for (const auto& [name, size] : kSizes) {
    if (name == stored) return size;
  }
  return std::nullopt;
}

Conversion find_conversion(std::string_view stored, DType dtype) {
  if (stored == stored_name_of(dtype)) {
    switch (dtype) {
      case DType::f32: return copy_elements<sizeof(float)>;
      case DType::bf16: return copy_elements<sizeof(BFloat16)>;
      case DType::i32: return copy_elements<sizeof(int32_t)>;
    }
  }
  if (stored == "F32") return conversion_to<float>(dtype);
  if (stored == "BF16") return conversion_to<BFloat16>(dtype);
  if (stored == "F16") return conversion_to<Half>(dtype);
  if (stored == "F64") return conversion_to<double>(dtype);
  return nullptr;
}

std::vector<std::byte> converted(std::span<const float> values, DType dtype) {
  std::vector<std::byte> bytes(values.size() * size_of(dtype));
  find_conversion(stored_name_of(DType::f32), dtype)(std::as_bytes(values).data(), bytes.data(), std::ssize(values));
  return bytes;
}

}  // namespace weft::detail
