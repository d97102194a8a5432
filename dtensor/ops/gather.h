#pragma once

#include "weft/dtensor/call_site.h"

// In both ops, `index` is i32 and has as many dimensions as x. Except along `dim`, it may not be larger than x. An
// index below 0 or past the end of `dim` is an Error on the CPU. On CUDA it leaves a NaN in the result, or the lowest
// i32.

namespace weft {

/// For dim = 1, out[i, j] = x[i, index[i, j]]. If x is sharded on `dim` it stays so, and the result is Partial.
DTensor gather(const OpArgument& x, int dim, const DTensor& index);

/// A copy of x to which, for dim = 1, each source[i, j] is added at [i, index[i, j]]. The order of the sums is fixed.
DTensor scatter_add(const OpArgument& x, int dim, const DTensor& index, const DTensor& source);

}  // namespace weft
