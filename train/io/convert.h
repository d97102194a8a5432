#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "weft/runtime/dtype.h"

namespace weft::detail {

/// What safetensors calls `dtype`: "F32", "BF16" or "I32".
const char* stored_name_of(DType dtype);

/// The bytes in an element of a safetensors type; nothing for a name that isn't one.
std::optional<int64_t> stored_size_of(std::string_view stored);

/// Converts `count` elements between buffers of any alignment.
using Conversion = void (*)(const std::byte* from, std::byte* to, int64_t count);

/// From a safetensors type to `dtype`. Floats round to nearest. Null where there is no such conversion.
Conversion find_conversion(std::string_view stored, DType dtype);

/// The bytes of `values` in a floating-point `dtype`.
std::vector<std::byte> converted(std::span<const float> values, DType dtype);

}  // namespace weft::detail
