#pragma once

#include "weft/kernels/kernels.h"

namespace weft::cpu {

/// Kernels::rope on the calling thread, for any two float types. `buffer` has room for one head.
void rotate_heads(const View& x, const View& table, const View& out, RopeOptions options, float* buffer);

}  // namespace weft::cpu
