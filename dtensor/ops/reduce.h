#pragma once

#include "weft/dtensor/dtensor.h"

namespace weft {

/// Of all elements, as an f32 scalar.
DTensor sum(const DTensor& x);
DTensor mean(const DTensor& x);

}  // namespace weft
