#pragma once

#include "weft/kernels/cuda/cublas_gemm.h"
#include "weft/kernels/cuda/selector.h"

namespace weft::detail::cuda {

/// Runs a GEMM and its epilogue on cuBLASLt, on our Hopper kernel or on our portable one, as `selector` chooses.
/// `cublas` is null under LinearKernels::custom.
void run_linear(Selector& selector, Queue queue, CublasGemm* cublas, LinearKernels wanted, const FusedGemm& call);

}  // namespace weft::detail::cuda
