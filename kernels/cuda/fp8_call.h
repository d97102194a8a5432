#pragma once

#include "weft/kernels/cuda/cublas_gemm.h"
#include "weft/kernels/cuda/selector.h"

namespace weft::detail::cuda {

/// As Kernels::check_can_quantize.
void check_has_fp8();

/// A GEMM with GemmOptions::quantized, which is a grouped one if it has `offsets`. `cublas` may be null.
void run_fp8_gemm(Selector& selector, Queue queue, CublasGemm* cublas, const GemmOperands<>& args, const View& offsets,
                  GemmOptions options);

}  // namespace weft::detail::cuda
