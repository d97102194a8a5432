#pragma once

#include "weft/kernels/kernels.h"

namespace weft::detail::cpu {

/// Kernels::rope for one head, on the calling thread. Returns the result in `buffer`, an f32 matrix at least as large
/// as `head`, which may be `head` itself. Row r of `head` is token first_token + r of the optional `positions`.
View rotate_head(const View& head, const View& table, const View& positions, RopeOptions options, const View& buffer);

/// Throws an Error if one of the optional `positions` has no row in `table`.
void check_positions(const View& positions, const View& table);

}  // namespace weft::detail::cpu
