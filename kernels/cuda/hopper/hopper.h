#pragma once

#include <string>

#include "weft/kernels/cuda/queue.h"
#include "weft/kernels/kernels.h"

// Our GEMM for Hopper GPUs, which applies a call's epilogue while the product is still in registers.

namespace weft::detail::cuda::hopper {

/// It takes bf16 matrices of at least 64 x 64 whose rows are aligned to 16 bytes, and results whose width is a multiple
/// of 8. On any other GPU, and in a build without CUTLASS, nothing suits it. The rest is for calls that do.
bool suits(const FusedGemm& call);

/// Whether the product has a tile for every multiprocessor.
bool fills_gpu(const FusedGemm& call);

/// Why the kernel, as it was compiled, must not be launched; or an empty string.
std::string refusal(const FusedGemm& call);

/// If `stalled` is not null, no wait on a barrier lasts more than a few seconds, and one that is given up sets that
/// flag in device memory.
void run(Queue queue, const FusedGemm& call, int* stalled);

}  // namespace weft::detail::cuda::hopper
