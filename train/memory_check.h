#pragma once

#include "weft/train/optimizer.h"

// What a Trainer asks before it allocates. Every rank of the mesh takes part, and all get the same error.

namespace weft {

/// Throws unless there is room for the optimizer's state, and for the parameters that have no memory yet.
void check_state_fits(const Module& model, const DeviceMesh& mesh, const UpdateRule& rule, DType dtype);

/// Throws unless there is room for an arena of `bytes`.
void check_arena_fits(const DeviceMesh& mesh, size_t bytes);

}  // namespace weft
