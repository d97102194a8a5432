#pragma once

#include <vector>

#include "weft/dtensor/ops/linear.h"

// The linear layers that ColwiseParallel and RowwiseParallel install. They compute what `linear` does. Under sequence
// parallelism they can also overlap their collectives with their GEMMs, as the recording's AsyncTp option allows.

namespace weft {

/// For weights that are sharded on their output features. The forward pass all-gathers the rows of x, with SwiGLU as
/// the GEMM's epilogue if asked. The backward pass reduce-scatters x's gradient, and gathers x again for the weights'.
std::vector<DTensor> column_parallel_linear(const DTensor& x, const std::vector<LinearWeights>& projections,
                                            const LinearEpilogue& epilogue);

/// For a weight that is sharded on its input features, so that each rank's product is a partial sum. The forward pass
/// reduces it to `placement` on `axis`, and adds any `residual`: in the GEMM, if there is nothing to reduce. The
/// backward pass all-gathers the result's gradient, and if x came from `swiglu`, that op's backward pass is the GEMM's
/// epilogue.
DTensor row_parallel_linear(const DTensor& x, const LinearWeights& projection, const DeviceMesh& axis,
                            const Placement& placement, const DTensor& residual);

}  // namespace weft
