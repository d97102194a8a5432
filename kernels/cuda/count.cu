#include "weft/kernels/cuda/launch.cuh"
#include "weft/kernels/cuda/launchers.h"

namespace weft::detail::cuda {
namespace {

/// One block is enough, as the input has at most an element for each token.
__global__ void __launch_bounds__(kBlockThreads) count_kernel(View in, View out, CountOptions options) {
  uint32_t total = 0;
#pragma unroll 4
  for (int64_t index = threadIdx.x; index < in.size(); index += kBlockThreads) {
    const int32_t value = in.row<int32_t>(index / in.cols)[index % in.cols];
    total += options.non_negative ? value >= 0 : value;
  }
  uint32_t* const totals = &shared<uint32_t>();
  totals[threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (int thread = 1; thread < kBlockThreads; ++thread) total += totals[thread];
  uint32_t& result = *out.row<uint32_t>(0);
  result = out.accumulate ? result + total : total;
}

}  // namespace

void count(Queue queue, const UnaryOperands<>& args, CountOptions options) {
  launch(queue, count_kernel, {1, kBlockThreads, kBlockThreads * sizeof(uint32_t)}, args.in, args.out, options);
}

}  // namespace weft::detail::cuda
