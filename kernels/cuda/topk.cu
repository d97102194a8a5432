// A warp finds the best k of a piece of a row, one in each pass over it. The winners of a long row's pieces then meet
// in further rounds.

#include "weft/kernels/cuda/launch.cuh"
#include "weft/kernels/cuda/launchers.h"
#include "weft/kernels/indexing.h"

namespace weft::detail::cuda {
namespace {

constexpr int64_t kLeastTopkPiece = 2048;

__device__ int64_t best_in_warp(int64_t mine) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    const auto exchange = [&](uint32_t word) {
      return __float_as_uint(__shfl_xor_sync(kWholeWarp, __uint_as_float(word), distance));
    };
    const uint64_t high = exchange(static_cast<uint64_t>(mine) >> 32), low = exchange(mine);
    mine = most(mine, static_cast<int64_t>(high << 32 | low));
  }
  return mine;
}

/// The results have k columns for each of the `pieces` of a row.
template <class T>
__global__ void __launch_bounds__(kBlockThreads)
    topk_kernel(TopkOperands<> args, TopkOptions options, int64_t piece_cols, int64_t pieces) {
  using formulas::Candidate;
  const int64_t warp = int64_t{blockIdx.x} * (kBlockThreads / kWarp) + threadIdx.x / kWarp;
  const int64_t row = warp / pieces, piece = warp % pieces, k = args.indices.cols / pieces;
  if (row >= args.indices.rows) return;
  const int64_t end = least((piece + 1) * piece_cols, args.in.cols);
  const int32_t flip = options.largest ? 0 : -1;
  int64_t previous = INT64_MAX;
  for (int64_t place = 0; place < k; ++place) {
    int64_t best = Candidate::kNone;
#pragma unroll 4
    for (int64_t col = piece * piece_cols + threadIdx.x % kWarp; col < end; col += kWarp) {
      const int64_t index = args.labels ? args.labels.row<int32_t>(row)[col] : options.first + col;
      const int64_t candidate = Candidate::of(formulas::key_of(args.in.row<T>(row)[col]) ^ flip, index);
      if (candidate < previous) best = most(best, candidate);
    }
    previous = best_in_warp(best);
    if (threadIdx.x % kWarp == 0) formulas::store_candidate(args, row, piece * k + place, previous);
  }
}

}  // namespace

void topk(Queue queue, const TopkOperands<>& args, TopkOptions options) {
  if (args.indices.size() == 0) return;
  const int64_t k = args.indices.cols, rows = args.indices.rows, piece_cols = most(kLeastTopkPiece, 4 * k);
  const int64_t pieces = most<int64_t>(ceil_div(args.in.cols, piece_cols), 1);
  TopkOperands<> round = args;
  if (pieces > 1) {
    round.keys = queue.scratch(rows, pieces * k, DType::i32);
    round.indices = queue.scratch(rows, pieces * k, DType::i32);
  }
  formulas::with_element_type(args.in.dtype, [&]<class T>(T /*type*/) {
    launch(queue, topk_kernel<T>, {ceil_div<int64_t>(rows * pieces, kBlockThreads / kWarp)}, round, options, piece_cols,
           pieces);
  });
  if (pieces == 1) return;
  topk(queue, {.in = round.keys, .labels = round.indices, .keys = args.keys, .indices = args.indices}, {});
}

}  // namespace weft::detail::cuda
