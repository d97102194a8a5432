#pragma once

#include "weft/dtensor/dtensor.h"

namespace weft {

DTensor relu(const DTensor& x);

enum class Gelu {
  exact,
  tanh,  ///< GPT-2's approximation.
};

DTensor gelu(const DTensor& x, Gelu form = Gelu::exact);

/// silu(gate) * up
DTensor swiglu(const DTensor& gate, const DTensor& up);

/// Over dimension `dim`, which is gathered if it is sharded.
DTensor softmax(const DTensor& x, int dim = -1);

}  // namespace weft
