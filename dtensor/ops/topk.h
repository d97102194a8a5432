#pragma once

#include "weft/dtensor/call_site.h"

// These take any type. NaN is larger than every number, and among equals the lower index comes first. If `dim` is
// sharded it stays so: the ranks exchange only their own winners.

namespace weft {

/// The indices are i32. The gradient of the values goes to the elements that they name.
struct ValuesAndIndices {
  DTensor values;
  DTensor indices;
};

/// The k largest or smallest elements along `dim`, in order.
ValuesAndIndices topk(const OpArgument& x, int64_t k, int dim = -1, bool largest = true);

ValuesAndIndices max(const OpArgument& x, int dim, bool keep_dim = false);
/// Of all elements. Those that are equal to it share its gradient evenly.
DTensor max(const DTensor& x);

DTensor argmax(const OpArgument& x, int dim, bool keep_dim = false);
/// The index in the flattened tensor.
DTensor argmax(const DTensor& x);

}  // namespace weft
