#include "weft/kernels/cuda/grids.cuh"
#include "weft/kernels/cuda/launchers.h"
#include "weft/kernels/row_formulas.h"

namespace weft::cuda {
namespace {

/// One pass: each thread merges its packs into a running summary, and the team merges those.
__global__ void __launch_bounds__(kBlockThreads)
    logit_statistics_kernel(View all_logits, View targets, View statistics, VocabularyShard shard) {
  const int64_t row = team_index();
  const View logits = part_of(all_logits, row, 0, 1, all_logits.cols);
  formulas::LogitSummary mine{-INFINITY, 0, 0};
  for_my_packs(logits.cols, [&](int64_t col) {
    const Pack loaded = load(logits, 0, col);
    const int count = least<int64_t>(logits.cols - col, kPack);
    const Pack pack = make_pack([&](int i) { return i < count ? loaded.value[i] : -INFINITY; });
    float largest = -INFINITY;
#pragma unroll
    for (const float logit : pack.value) largest = fmaxf(largest, logit);
    const float origin = largest == -INFINITY ? 0.0F : largest;
    const float total = sum_of(make_pack([&](int i) { return formulas::exponential(pack.value[i] - origin); }));
    mine = formulas::merge(mine, {largest, total, 0});
  });
  const float largest = reduce_team(mine.largest, Larger{});
  const float total = reduce_team(formulas::merge(mine, {largest, 0, 0}).sum, Plus{});
  if (row >= statistics.rows || !leads_team()) return;

  const int32_t target = *targets.row<int32_t>(row);
  const int64_t col = target - shard.first;
  float* result = statistics.row<float>(row);
  result[0] = largest;
  result[1] = target < shard.size ? total : NAN;
  result[2] = target >= shard.size ? NAN : col >= 0 && col < logits.cols ? load_one(logits, 0, col) : 0.0F;
}

__global__ void __launch_bounds__(kBlockThreads)
    cross_entropy_kernel(View logits, View targets, View statistics, View grad_loss, View losses, View grad_logits,
                         VocabularyShard shard) {
  const int64_t row = team_index();
  if (row >= targets.rows) return;
  const int32_t target = *targets.row<int32_t>(row);
  formulas::LogitSummary summary = formulas::summarize(statistics, row, targets.rows);
  if (target >= shard.size) summary.sum = NAN;
  if (leads_team()) store_one(losses, row, 0, target < 0 ? 0.0F : summary.loss());
  if (!grad_logits) return;

  const float scale = load_one(grad_loss, 0, 0);
  for_my_packs(grad_logits.cols, [&](int64_t col) {
    if (target < 0) return store(grad_logits, row, col, {});
    const Pack pack = load(logits, row, col);
    const int64_t hot = target - shard.first - col;
    store(grad_logits, row, col,
          make_pack([&](int i) { return formulas::cross_entropy_grad(summary, pack.value[i], i == hot, scale); }));
  });
}

}  // namespace

void logit_statistics(Queue queue, const LogitStatisticsOperands<>& args, VocabularyShard shard) {
  launch(queue, logit_statistics_kernel, team_grid(args.targets.rows, args.logits.cols), args.logits, args.targets,
         args.statistics, shard);
}

void cross_entropy(Queue queue, const CrossEntropyOperands<>& args, VocabularyShard shard) {
  launch(queue, cross_entropy_kernel, team_grid(args.targets.rows, args.grad_logits.cols), args.logits, args.targets,
         args.statistics, args.grad_loss, args.losses, args.grad_logits, shard);
}

}  // namespace weft::cuda
