#pragma once

#include <array>

#include "weft/dtensor/dtensor.h"

namespace weft {

/// x / sqrt(mean(x²) + epsilon) * weight, over the last dimension. A shorter weight normalises each head of its size.
DTensor rms_norm(const DTensor& x, const DTensor& weight, float epsilon);

/// {rms_norm(x + branch), x + branch}, in one pass over memory.
std::array<DTensor, 2> add_rms_norm(const DTensor& x, const DTensor& branch, const DTensor& weight, float epsilon);

}  // namespace weft
