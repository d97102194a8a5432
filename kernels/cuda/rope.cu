#include "weft/kernels/cuda/grids.cuh"
#include "weft/kernels/cuda/launchers.h"
#include "weft/kernels/row_formulas.h"

namespace weft::cuda {
namespace {

/// A thread takes a pack from the first half of a head, and its partner from the second.
__global__ void __launch_bounds__(kBlockThreads) rope_kernel(View x, View table, View out, RopeOptions options) {
  const int64_t half = table.cols / 2;
  const int64_t heads = x.cols / table.cols;
  const Position at = pack_position(half);
  const int64_t token = at.row / heads;
  if (token >= x.rows) return;
  const int64_t first = at.row % heads * table.cols;
  const int64_t position = (options.first_token + token) % table.rows;

  const auto in = load_each(0, at.col, part_of(x, token, first, 1, half), part_of(x, token, first + half, 1, half),
                            part_of(table, position, 0, 1, half), part_of(table, position, half, 1, half));
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    store(part_of(out, token, first + side * half, 1, half), 0, at.col, make_pack([&](int i) {
            return formulas::rotate(in(0, i), in(1, i), in(2, i), options.inverse ? -in(3, i) : in(3, i)).value[side];
          }));
  }
}

}  // namespace

void rope(Queue queue, const RopeOperands<>& args, RopeOptions options) {
  if (args.x.size() == 0) return;
  launch(queue, rope_kernel, pack_grid(args.x.size() / args.table.cols, args.table.cols / 2), args.x, args.table,
         args.out, options);
}

}  // namespace weft::cuda
