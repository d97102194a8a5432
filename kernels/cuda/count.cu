#include "weft/kernels/cuda/launchers.h"
#include "weft/kernels/cuda/pack.cuh"

namespace weft::detail::cuda {
namespace {

__device__ uint32_t counted(int32_t value, CountOptions options) { return options.non_negative ? value >= 0 : value; }

__device__ void store_count(const View& out, int64_t row, int64_t col, uint32_t total) {
  uint32_t& result = out.row<uint32_t>(row)[col];
  result = out.accumulate ? result + total : total;
}

/// A block for each element of `out`, which sums a row of `in` or all of it. One block is enough for the latter, as
/// such inputs have about an element for each token.
__global__ void __launch_bounds__(kBlockThreads) count_kernel(View in, View out, CountOptions options) {
  if (out.rows > 1) in = part_of(in, blockIdx.x, 0, 1, in.cols);
  uint32_t total = 0;
#pragma unroll 4
  for (int64_t index = threadIdx.x; index < in.size(); index += kBlockThreads) {
    total += counted(in.row<int32_t>(index / in.cols)[index % in.cols], options);
  }
  uint32_t* const totals = &shared<uint32_t>();
  totals[threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (int thread = 1; thread < kBlockThreads; ++thread) total += totals[thread];
  store_count(out, blockIdx.x, 0, total);
}

__global__ void __launch_bounds__(kBlockThreads) count_columns_kernel(View in, View out, CountOptions options) {
  const int64_t col = int64_t{blockIdx.x} * kBlockThreads + threadIdx.x;
  if (col >= out.cols) return;
  uint32_t total = 0;
#pragma unroll 4
  for (int64_t row = 0; row < in.rows; ++row) total += counted(in.row<int32_t>(row)[col], options);
  store_count(out, 0, col, total);
}

}  // namespace

void count(Queue queue, const UnaryOperands<>& args, CountOptions options) {
  if (args.out.size() == 0) return;
  if (args.out.cols > 1) {
    return launch(queue, count_columns_kernel, {ceil_div<int64_t>(args.out.cols, kBlockThreads)}, args.in, args.out,
                  options);
  }
  launch(queue, count_kernel, {args.out.rows, kBlockThreads, kBlockThreads * sizeof(uint32_t)}, args.in, args.out,
         options);
}

}  // namespace weft::detail::cuda
