#pragma once

#include "weft/dtensor/ops/number.h"

// New tensors, made on the device, so that a loss function may call these.

namespace weft {

/// Replicated. Without a `dtype`, an integer `value` gives i32 and a float gives f32.
DTensor full(const DeviceMesh& mesh, const Shape& shape, Number value, std::optional<DType> dtype = {});
/// With the shape and the shards of `x`, and by default its type.
DTensor full_like(const DTensor& x, Number value, std::optional<DType> dtype = {});

/// The replicated vector start, start + step and so on, short of `end`. It is i32 if all three are integers, else f32.
DTensor arange(const DeviceMesh& mesh, Number start, Number end, Number step = 1);
inline DTensor arange(const DeviceMesh& mesh, Number end) { return arange(mesh, 0, end); }

}  // namespace weft
