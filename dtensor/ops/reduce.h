#pragma once

#include <vector>

#include "weft/dtensor/call_site.h"

namespace weft {

// A sum of i32 is an exact i32, and their mean is f32.

/// Of all elements, as a scalar. That of bf16 is f32.
DTensor sum(const DTensor& x);
DTensor mean(const DTensor& x);

/// Over `dims`, which are dropped or kept with an extent of 1, in the type of x. Over a shard, the result is Partial.
DTensor sum(const OpArgument& x, const std::vector<int>& dims, bool keep_dims = false);
DTensor mean(const OpArgument& x, const std::vector<int>& dims, bool keep_dims = false);

}  // namespace weft
