#include "weft/kernels/cuda/launch.cuh"
#include "weft/kernels/cuda/trial.h"
#include "weft/runtime/custom_kernel.h"

namespace weft::detail::cuda {
namespace {

constexpr int64_t kFilledByBlock = 64 * kBlockThreads;

/// The values come from SplitMix64's mixing function.
__global__ void __launch_bounds__(kBlockThreads)
    fill_uniform_kernel(View out, uint64_t seed, float width, bool for_fp8) {
  const int64_t first = blockIdx.x * kFilledByBlock, end = least(first + kFilledByBlock, out.size());
  for (int64_t index = first + threadIdx.x; index < end; index += kBlockThreads) {
    uint64_t bits = ((seed << 48) + index + 1) * 0x9e3779b97f4a7c15U;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9U;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebU;
    const int64_t row = index / out.cols, col = index % out.cols;
    float value = (static_cast<float>(bits >> 40) * 0x1p-24F - 0.5F) * width;
    if (for_fp8)
      value = __uint_as_float(__float_as_uint(value) & 0xfff00000U) * (row % 3 == 0 ? 2 : 1) / (col % 3 == 1 ? 2 : 1);
    write_element(out, row, col, value);
  }
}

/// A thread for each element.
__global__ void __launch_bounds__(kBlockThreads)
    gemm_on_rows_kernel(View a, View b, View bias, View out, GemmOptions options, RowSample rows) {
  const int64_t index = int64_t{blockIdx.x} * kBlockThreads + threadIdx.x;
  const int64_t row = rows.first + index % rows.count * rows.step, col = index / rows.count;
  if (col >= out.cols) return;
  float total = 0;
  for (int64_t i = 0; i < (options.transpose_a ? a.rows : a.cols); ++i) {
    total += (options.transpose_a ? read_element(a, i, row) : read_element(a, row, i)) *
             (options.transpose_b ? read_element(b, col, i) : read_element(b, i, col));
  }
  write_element(out, row, col, bias ? total + read_element(bias, 0, col) : total);
}

}  // namespace

void fill_uniform(Queue queue, const View& out, uint64_t seed, float deviation, bool for_fp8) {
  constexpr float kWidthOfUnitDeviation = 3.4641016F;  // The square root of 12.
  View written = out;
  written.accumulate = false;
  launch(queue, fill_uniform_kernel, {ceil_div(out.size(), kFilledByBlock)}, written, seed,
         deviation * kWidthOfUnitDeviation, for_fp8);
}

void gemm_on_rows(Queue queue, const GemmOperands<>& args, GemmOptions options, RowSample rows) {
  launch(queue, gemm_on_rows_kernel, {ceil_div<int64_t>(rows.count * args.out.cols, kBlockThreads)}, args.a, args.b,
         args.bias, args.out, options, rows);
}

}  // namespace weft::detail::cuda
