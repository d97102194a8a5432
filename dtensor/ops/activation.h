#pragma once

#include "weft/dtensor/ops/functions.h"

namespace weft {

enum class Gelu {
  exact,
  tanh,  ///< GPT-2's approximation.
};

DTensor gelu(const OpArgument& x, Gelu form = Gelu::exact);

/// silu(gate) * up
DTensor swiglu(const OpArgument& gate, const DTensor& up);

/// Over dimension `dim`, which is gathered if it is sharded.
DTensor softmax(const OpArgument& x, int dim = -1);
/// Over dimension `dim`, which stays sharded: the ranks exchange only a few numbers for each row.
DTensor log_softmax(const OpArgument& x, int dim = -1);

}  // namespace weft
