#pragma once

#include <vector>

#include "weft/dtensor/dtensor.h"

namespace weft {

/// Of all elements, as an f32 scalar.
DTensor sum(const DTensor& x);
DTensor mean(const DTensor& x);

/// Over `dims`, which are dropped or kept with an extent of 1, in the type of x. Over a shard, the result is Partial.
DTensor sum(const DTensor& x, const std::vector<int>& dims, bool keep_dims = false);
DTensor mean(const DTensor& x, const std::vector<int>& dims, bool keep_dims = false);

}  // namespace weft
