#include "weft/kernels/cuda/cuda_kernels.h"
#include "weft/runtime/error.h"

namespace weft::detail {

std::unique_ptr<Kernels> make_cuda_kernels(Device& /*device*/, const KernelOptions& /*options*/) {
  fail("this build of weft has no CUDA kernels; use the CPU, or build again where nvcc is found.");
}

}  // namespace weft::detail
