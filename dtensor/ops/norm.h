#pragma once

#include <array>

#include "weft/dtensor/call_site.h"

// Norms are over the last dimension. A shorter weight normalises each head of its size.

namespace weft {

/// x / sqrt(mean(x²) + epsilon) * (offset + weight). Gemma has an offset of 1, which is added in f32.
DTensor rms_norm(const OpArgument& x, const DTensor& weight, float epsilon, float offset = 0);
/// (x - mean) / sqrt(variance + epsilon) * weight + bias. The bias may be null.
DTensor layer_norm(const OpArgument& x, const DTensor& weight, const DTensor& bias, float epsilon);

/// {norm(x + branch), x + branch}, in one pass over memory.
std::array<DTensor, 2> add_rms_norm(const OpArgument& x, const DTensor& branch, const DTensor& weight, float epsilon,
                                    float offset = 0);
std::array<DTensor, 2> add_layer_norm(const OpArgument& x, const DTensor& branch, const DTensor& weight,
                                      const DTensor& bias, float epsilon);

}  // namespace weft
