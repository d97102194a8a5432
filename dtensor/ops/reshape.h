#pragma once

#include "weft/dtensor/call_site.h"

namespace weft {

/// The same elements in a new shape, one extent of which may be -1. Where dimensions are merged or divided, the
/// outermost stays sharded.
DTensor reshape(const OpArgument& x, Shape shape);

inline DTensor flatten(const DTensor& x) { return reshape(x, {product(x.shape())}); }

}  // namespace weft
