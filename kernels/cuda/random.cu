#include "weft/kernels/cuda/grids.cuh"
#include "weft/kernels/cuda/launchers.h"
#include "weft/kernels/random.h"

namespace weft::detail::cuda {
namespace {

__global__ void __launch_bounds__(kBlockThreads) random_normal_kernel(View out, RandomOptions options) {
  const Position at = pack_position(out.cols);
  const View mine = part_of(out, at.row, at.col, 1, kPack);
  // A shard need not start where a quad does.
  const int64_t first = formulas::random_index(options, at.row, at.col);
  for (int64_t quad = first / 4; mine && 4 * quad < first + mine.cols; ++quad) {
    const formulas::Values<4> values = formulas::normal_quad(options, quad);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int64_t col = 4 * quad + i - first;
      if (col >= 0 && col < mine.cols) mine.row<float>(0)[col] = values.value[i];
    }
  }
}

}  // namespace

void random_normal(Queue queue, const OutputOperands<>& args, RandomOptions options) {
  launch(queue, random_normal_kernel, pack_grid(args.out.rows, args.out.cols), args.out, options);
}

}  // namespace weft::detail::cuda
