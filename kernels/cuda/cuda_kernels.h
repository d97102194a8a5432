#pragma once

#include "weft/kernels/kernels.h"

namespace weft::detail {

/// The kernels of a CUDA device. An Error in a build without CUDA.
std::unique_ptr<Kernels> make_cuda_kernels(Device& device, const KernelOptions& options);

}  // namespace weft::detail
