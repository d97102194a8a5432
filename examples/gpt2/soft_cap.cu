#include <cuda_runtime.h>

#include <stdexcept>

#include "soft_cap.h"

namespace gpt2 {
namespace {

__global__ void soft_cap_kernel(weft::View x, weft::View grad, weft::View out) {
  for (int64_t col = threadIdx.x; col < x.cols; col += blockDim.x) soft_cap_element(x, grad, out, blockIdx.x, col);
}

}  // namespace

void soft_cap_on_cuda(const weft::View x, const weft::View grad, const weft::View out, cudaStream_t stream) {
  if (x.size() == 0) return;  // A shard may be empty.
  const cudaLaunchConfig_t config{static_cast<unsigned>(x.rows), 128, 0, stream};
  const cudaError_t status = cudaLaunchKernelEx(&config, soft_cap_kernel, x, grad, out);
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

}  // namespace gpt2
