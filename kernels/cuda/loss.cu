// A team takes a row of logits, and vector v of it always falls to thread v % blockDim.x. No thread reads what another
// writes, so the gradient may replace the logits with no barrier.

#include "weft/kernels/cuda/grids.cuh"
#include "weft/kernels/cuda/launchers.h"
#include "weft/kernels/row_formulas.h"

namespace weft::detail::cuda {
namespace {

constexpr int kLargestLossTeam = 512;

/// A row's target. One thread of the team has it: the one whose vector holds its logit, or else the first.
template <class V>
struct Target {
  __device__ Target(int32_t id, const Row<V>& logits, VocabularyShard shard) {
    const int64_t col = id - shard.first;
    if (col >= 0 && col < int64_t{logits.count} * V::kWidth) {
      index = static_cast<int>(col) / V::kWidth;
      one_hot = 1U << col % V::kWidth;
    }
    mine = index % blockDim.x == threadIdx.x;
    vector = logits.only_if(mine).load(index);
  }

  __device__ bool is_at(int i) const { return (one_hot >> i & 1) != 0; }

  /// Zero if this shard doesn't have it.
  __device__ float logit() const {
    float result = 0;
    unrolled<V::kWidth>([&](int i) { result = is_at(i) ? vector[i] : result; });
    return result;
  }

  int index = 0;
  unsigned one_hot = 0;  ///< Over the vector. With an index in its place, the vector could not stay in registers.
  bool mine;
  V vector;
};

/// Each thread merges its batches into a running summary, and the team merges those. The whole block must call it.
/// As much of the row as fits is copied into `copy`.
template <class V>
__device__ formulas::LogitSummary summarize_row(const Row<V>& logits, const Row<V>& copy, float target_logit) {
  formulas::LogitSummary mine{-INFINITY, 0, 0};
#pragma unroll 1
  for (int first = threadIdx.x; first < logits.count; first += piece_size<V>()) {
    const Batch<V> batch = logits.load_batch(first, V::of([](int) { return -INFINITY; }));
    copy.store_batch(first, batch);
    float largest = -INFINITY, total = 0;
    for_elements<V>([&](int k, int i) { largest = fmaxf(largest, batch[k][i]); });
    const float origin = largest == -INFINITY ? 0.0F : largest;
    for_elements<V>([&](int k, int i) { total += formulas::exponential(batch[k][i] - origin); });
    mine = formulas::merge(mine, {largest, total, 0});
  }
  const float largest = reduce_team(mine.largest, Larger{});
  return {largest, reduce_team(formulas::merge(mine, {largest, 0, 0}).sum, Plus{}), target_logit};
}

template <class V>
__global__ void __launch_bounds__(kLargestLossTeam)
    logit_statistics_kernel(LogitStatisticsOperands<> args, VocabularyShard shard) {
  const bool present = team_index() < args.targets.rows;
  const int64_t row = present ? team_index() : 0;
  const int32_t id = *args.targets.row<int32_t>(row);
  const Row<V> logits = row_of<V>(args.logits, row, args.logits.cols / V::kWidth).only_if(present && id >= 0);
  const Target<V> target(id, logits, shard);
  const formulas::LogitSummary summary = summarize_row(logits, logits.only_if(false), target.logit());
  if (!present || !target.mine) return;

  float* result = args.statistics.row<float>(row);
  result[0] = summary.largest;
  result[1] = id < shard.size ? summary.sum : NAN;
  result[2] = id < shard.size ? summary.target_logit : NAN;
}

/// With `kOnePass` it finds the statistics itself, and meanwhile keeps the row's first `kept` vectors in shared memory.
/// It then starts the gradient with the rest, which it read last and so finds in the L2 cache.
template <class V, bool kOnePass>
__global__ void __launch_bounds__(kLargestLossTeam, 1)
    cross_entropy_kernel(CrossEntropyOperands<> args, VocabularyShard shard, int kept) {
  const bool present = team_index() < args.targets.rows;
  const int64_t row = present ? team_index() : 0;
  const int32_t id = present ? *args.targets.row<int32_t>(row) : -1;
  const int vectors = args.logits.cols / V::kWidth;
  const Row<V> logits = row_of<V>(args.logits, row, vectors).only_if(id >= 0);
  const Row<V> copy{shared_after_teams<V>() + threadIdx.y * kept, kOnePass ? kept : 0};
  const Target<V> target(id, logits, shard);
  formulas::LogitSummary summary = kOnePass ? summarize_row(logits, copy, target.logit())
                                            : formulas::summarize(args.statistics, row, args.targets.rows);
  if (!present) return;
  if (id >= shard.size) summary.sum = NAN;
  if (target.mine) store_one(args.losses, row, 0, id < 0 ? 0.0F : summary.loss());
  if (!args.grad_logits) return;

  const Row<V> grad = row_of<V>(args.grad_logits, row, vectors);
  if (id < 0) {
    for (int index = threadIdx.x; index < vectors; index += blockDim.x) grad.store(index, {});
    return;
  }
  const float scale = load_one(args.grad_loss, args.grad_loss.rows == 1 ? 0 : row, 0);
  const auto write_gradient = [&](const Row<V>& from, int begin) {
#pragma unroll 1
    for (int first = begin + threadIdx.x; first < from.count; first += piece_size<V>()) {
      const Batch<V> batch = from.load_batch(first);
      Row<V>{grad.data, from.count}.store_batch(
          first, make_batch<V>([&](int k, int i) { return cross_entropy_grad(summary, batch[k][i], false, scale); }));
    }
  };
  write_gradient(logits, copy.count);
  write_gradient(copy, 0);
  // Writing the target's vector again keeps a comparison out of the loops above.
  grad.only_if(target.mine).store(target.index, V::of([&](int i) {
                                    return cross_entropy_grad(summary, target.vector[i], target.is_at(i), scale);
                                  }));
}

/// Gives each thread about four batches or more.
template <class V>
Grid loss_grid(int64_t rows, int64_t cols) {
  const int vectors = small_count(cols, "logits in a row") / V::kWidth;
  return teams_of(least(vectors / (4 * V::kBatch), kLargestLossTeam), rows);
}

/// How many vectors of its row each team has room for. If that is not all, it is as many for each thread.
template <class V>
int vectors_to_keep(const Grid& grid, int64_t cols) {
  const size_t room = attribute_of_gpu(cudaDevAttrMaxSharedMemoryPerBlockOptin) - grid.shared_bytes;
  return least<int64_t>(cols / V::kWidth, room / (sizeof(V) * grid.threads.x * grid.threads.y) * grid.threads.x);
}

}  // namespace

void logit_statistics(Queue queue, const LogitStatisticsOperands<>& args, VocabularyShard shard) {
  with_vector(args.logits.dtype, fills_vectors(args.logits.cols, {args.logits}), [&]<class V>(V /*type*/) {
    launch(queue, logit_statistics_kernel<V>, loss_grid<V>(args.targets.rows, args.logits.cols), args, shard);
  });
}

void cross_entropy(Queue queue, const CrossEntropyOperands<>& args, VocabularyShard shard) {
  const bool one_pass = !args.statistics, aligned = fills_vectors(args.logits.cols, {args.logits, args.grad_logits});
  with_vector(args.logits.dtype, aligned, [&]<class V>(V /*type*/) {
    Grid grid = loss_grid<V>(args.targets.rows, one_pass ? args.logits.cols : args.grad_logits.cols);
    const int kept = one_pass ? vectors_to_keep<V>(grid, args.grad_logits.cols) : 0;
    grid.shared_bytes += sizeof(V) * kept * grid.threads.y;
    launch(queue, one_pass ? cross_entropy_kernel<V, true> : cross_entropy_kernel<V, false>, grid, args, shard, kept);
  });
}

}  // namespace weft::detail::cuda
