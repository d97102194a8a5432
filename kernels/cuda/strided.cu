// The kernels that see more than two dimensions, through Strides.

#include "weft/kernels/cuda/grids.cuh"
#include "weft/kernels/cuda/launchers.h"
#include "weft/kernels/dropout_mask.h"

namespace weft::detail::cuda {
namespace {

__global__ void __launch_bounds__(kBlockThreads) gather_kernel(View in, View out, Strides strides) {
  const Position at = pack_position(out.cols);
  if (at.row >= out.rows) return;
  const int64_t first = strides.row_start(at.row) + at.col * strides.col_stride;
  const int64_t count = least<int64_t>(out.cols - at.col, kPack);
  if (strides.col_stride == 1) {
    return put(out, at.row, at.col, fetch({address_of(in, 0, first), 1, count, count, in.dtype}, 0, 0));
  }
  PackBits bits{};
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    if (i >= count) continue;
    const int64_t index = first + i * strides.col_stride;
    if (in.dtype == DType::bf16) {
      bits.word[i / 2] |= uint32_t{in.row<uint16_t>(0)[index]} << (i % 2 * 16);
    } else {
      bits.word[i] = in.row<uint32_t>(0)[index];
    }
  }
  put(out, at.row, at.col, bits);
}

__global__ void __launch_bounds__(kBlockThreads)
    dropout_kernel(View x, View counter, View samples, View out, DropoutOptions options) {
  const Position at = pack_position(out.cols);
  if (at.row >= out.rows) return;
  const formulas::DropoutMask mask(options, counter);
  const int64_t start = options.whole.row_start(at.row) + at.col;
  int64_t sample = start / options.sample_size, place = start % options.sample_size;
  Pack pack = load(x, at.row, at.col);
  formulas::RandomBits bits{};
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    if (at.col + i >= out.cols) continue;
    // A pack need not start where a block does, and may run on into the next sample.
    const int lane = place % mask.kBlock;
    if (i == 0 || lane == 0) bits = mask.bits(samples.row<float>(0)[sample], place / mask.kBlock);
    const uint32_t word = lane < 2 ? bits.word[0] : lane < 4 ? bits.word[1] : lane < 6 ? bits.word[2] : bits.word[3];
    pack.value[i] *= mask.factor(word >> (lane % 2 * 16));
    if (++place < options.sample_size) continue;
    place = 0;
    ++sample;
  }
  store(out, at.row, at.col, pack);
}

}  // namespace

void gather(Queue queue, const UnaryOperands<>& args, const Strides& strides) {
  launch(queue, gather_kernel, pack_grid(args.out.rows, args.out.cols), args.in, args.out, strides);
}

void dropout(Queue queue, const DropoutOperands<>& args, const DropoutOptions& options) {
  launch(queue, dropout_kernel, pack_grid(args.out.rows, args.out.cols), args.x, args.counter, args.samples, args.out,
         options);
}

}  // namespace weft::detail::cuda
