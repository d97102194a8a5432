#pragma once

#include "weft/kernels/cuda/selector.h"

namespace weft::detail::cuda {

/// Kernels::grouped_gemm. Only our portable kernel runs it, and the selector checks that on each new shape.
void run_grouped_gemm(Selector& selector, Queue queue, const GroupedGemmOperands<>& args, GemmOptions options);

}  // namespace weft::detail::cuda
