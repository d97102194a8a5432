#pragma once

#include "weft/dtensor/call_site.h"

namespace weft {

/// The matrix product over the last two dimensions, as in NumPy: the dimensions before them broadcast, and a vector
/// stands for a row on the left and a column on the right. Shards of the inner dimension give a Partial.
DTensor matmul(const OpArgument& a, const DTensor& b);

}  // namespace weft
