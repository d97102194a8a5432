#pragma once

#include <cuda_runtime_api.h>

#include <span>

#include "weft/runtime/dtype.h"

namespace weft::detail::cuda {

/// The addresses travel as a kernel's parameters, which hold 4 KiB.
inline constexpr size_t kMaxSummands = 256;

/// `sum_in_order` of mesh/sum.h, for the memory of one GPU.
void sum_in_order(cudaStream_t stream, std::span<const void* const> inputs, void* output, int64_t count, DType dtype);

}  // namespace weft::detail::cuda
