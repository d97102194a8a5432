#include "weft/kernels/cuda/launchers.h"
#include "weft/kernels/cuda/pack.cuh"
#include "weft/kernels/row_formulas.h"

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

/// Each warp of the one block takes a run of the targets. It counts its labelled ones, and once all warps have done so
/// it knows where each goes.
__global__ void __launch_bounds__(kBlockThreads) pack_targets_kernel(PackTargetsOperands<> args, int rows) {
  constexpr int kWarps = kBlockThreads / kWarp;
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int length = ceil_div(rows, kBlockThreads) * kWarp;
  const int begin = least(warp * length, rows), end = least(begin + length, rows);
  const auto labelled_lanes = [&](int first) {
    return __ballot_sync(kWholeWarp, first + lane < end && *args.targets.row<int32_t>(first + lane) >= 0);
  };

  int own = 0;
  for (int first = begin; first < end; first += kWarp) own += __popc(labelled_lanes(first));
  int* const counts = &shared<int>();
  if (lane == 0) counts[warp] = own;
  __syncthreads();
  int earlier = 0, total = 0;
  for (int other = 0; other < kWarps; ++other) {
    earlier += other < warp ? counts[other] : 0;
    total += counts[other];
  }
  if (threadIdx.x == 0) *args.count.row<int32_t>(0) = total;

  for (int first = begin; first < end; first += kWarp) {
    const unsigned lanes = labelled_lanes(first);
    const int row = first + lane, before = earlier + __popc(lanes & ((1U << lane) - 1));
    if (row < end) formulas::place_target(args, row, (lanes >> lane & 1) != 0 ? before : total + row - before);
    earlier += __popc(lanes);
  }
}

}  // namespace

void pack_targets(Queue queue, const PackTargetsOperands<>& args) {
  launch(queue, pack_targets_kernel, {1, kBlockThreads, kBlockThreads / kWarp * sizeof(int)}, args,
         small_count(args.targets.rows, "targets"));
}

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
