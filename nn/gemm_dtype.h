#pragma once

#include "weft/nn/module.h"

namespace weft {

struct GemmDTypeOptions {
  /// Holds the weights that are frozen at `materialize` in 8 bits alone, which halves their memory and changes no
  /// product. They can be loaded and assigned to, but not saved, since their first values are gone.
  bool quantize_frozen = false;
};

/// Makes the linear layers and the experts at or below `module` multiply in 8 bits, in the forward pass and in both
/// backward products. GemmDType::none undoes it. Routers and adapters stay in the compute type, which must be bf16, and
/// so does the head of `linear_cross_entropy`. Call it before `materialize`.
void set_gemm_dtype(Module& module, GemmDType dtype, const GemmDTypeOptions& options = {});

}  // namespace weft
