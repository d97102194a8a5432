#pragma once

#include <span>

#include "weft/runtime/dtype.h"

namespace weft::detail {

/// output[i] = inputs[0][i] + inputs[1][i] + ... in host memory: added in that order in fp32, and rounded once to
/// `dtype`, which is f32 or bf16. There are at least two inputs, and `output` may be one of them.
void sum_in_order(std::span<const void* const> inputs, void* output, int64_t count, DType dtype);

}  // namespace weft::detail
