#pragma once

#include <vector>

#include "weft/dtensor/call_site.h"

// Ops that move elements without changing them. Each makes a copy, and takes i32 too. A negative dimension counts from
// the last.

namespace weft {

/// Dimension i of the result is dimension order[i] of x, sharded as it was.
DTensor permute(const OpArgument& x, const std::vector<int>& order);
DTensor transpose(const OpArgument& x, int first = -2, int second = -1);

/// Repeats x along new leading dimensions and along those of extent 1.
DTensor broadcast_to(const OpArgument& x, const Shape& shape);

/// The indices from `begin` up to but not including `end`, which count from the end if negative. `dim` is gathered if
/// it is sharded, here and in `concatenate`.
DTensor slice(const OpArgument& x, int dim, int64_t begin, int64_t end);
DTensor concatenate(const std::vector<DTensor>& parts, int dim);

}  // namespace weft
