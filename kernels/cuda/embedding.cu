#include "weft/kernels/cuda/grids.cuh"
#include "weft/kernels/cuda/launchers.h"

namespace weft::cuda {
namespace {

// Going backward, every token looks at every other of the same launch, so launches are short and the work stays linear.
constexpr int64_t kTokensInLaunch = 2048;
constexpr int64_t kWarpCols = kWarp * kPack;

/// Absent if the shard does not have the id.
__device__ View row_for(const View& table, int32_t id, VocabularyShard shard) {
  return id < shard.first ? View{} : part_of(table, id - shard.first, 0, 1, table.cols);
}

__global__ void __launch_bounds__(kBlockThreads)
    embedding_kernel(View ids, View table, View out, VocabularyShard shard) {
  const Position at = pack_position(out.cols);
  if (at.row >= out.rows) return;
  const int32_t id = *ids.row<int32_t>(at.row);
  const bool known = id >= 0 && id < shard.size;
  store(out, at.row, at.col, known ? load(row_for(table, id, shard), 0, at.col) : make_pack([](int) { return NAN; }));
}

/// A warp has some columns of one token. The first token with an id sums for all that have it, in their order, so no
/// two warps write to one place and no atomics are needed.
__global__ void __launch_bounds__(kBlockThreads)
    embedding_backward_kernel(View grad_out, View ids, View grad_table, VocabularyShard shard) {
  const auto [token, col] = pack_position(round_up(grad_out.cols, int64_t{kWarpCols}));
  if (token >= ids.rows) return;
  const int32_t id = *ids.row<int32_t>(token);
  const View target = row_for(grad_table, id, shard);
  if (!target) return;

  Pack total{};
  for (int first = 0; first < ids.rows; first += kWarp) {
    const int other = first + threadIdx.x % kWarp;
    unsigned matches = __ballot_sync(kWholeWarp, other < ids.rows && *ids.row<int32_t>(other) == id);
    for (; matches != 0; matches &= matches - 1) {
      const int match = first + __ffs(matches) - 1;
      if (match < token) return;
      total = total + load(grad_out, match, col);
    }
  }
  store(target, 0, col, total);
}

}  // namespace

void embedding(Queue queue, const EmbeddingOperands<>& args, VocabularyShard shard) {
  launch(queue, embedding_kernel, pack_grid(args.out.rows, args.out.cols), args.ids, args.table, args.out, shard);
}

void embedding_backward(Queue queue, const EmbeddingBackwardOperands<>& args, VocabularyShard shard) {
  if (!args.grad_table.accumulate) map(queue, formulas::Fill{}, {&args.grad_table, 1});
  View sums = args.grad_table;
  sums.accumulate = true;
  for (int64_t first = 0; first < args.ids.rows; first += kTokensInLaunch) {
    const View grads = part_of(args.grad_out, first, 0, kTokensInLaunch, args.grad_out.cols);
    launch(queue, embedding_backward_kernel, pack_grid(grads.rows, round_up(grads.cols, kWarpCols)), grads,
           part_of(args.ids, first, 0, kTokensInLaunch, 1), sums, shard);
  }
}

}  // namespace weft::cuda
