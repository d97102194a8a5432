#pragma once

#include "weft/kernels/kernels.h"

namespace weft::detail::cpu {

/// Kernels::rope for one head, on the calling thread. Returns the result in `buffer`, an f32 matrix at least as large
/// as `head`, which may be `head` itself.
View rotate_head(const View& head, const View& table, RopeOptions options, const View& buffer);

}  // namespace weft::detail::cpu
