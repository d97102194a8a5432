#pragma once

#include "weft/nn/module.h"

namespace weft {

enum class Recompute {
  none,
  cheap,  ///< Only what needs no matrix product and no communication: norms, activations and the like.
  block,  ///< Everything but the module's inputs and outputs.
};

/// Makes `module` drop its activations after each call, and compute them again when backward needs them. The same
/// instructions run on the same inputs, so gradients have the same bits as without.
void recompute(Module& module, Recompute what = Recompute::block);

}  // namespace weft
