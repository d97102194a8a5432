#include "weft/kernels/cpu/attention_plan.h"
#include "weft/kernels/cpu/cpu_kernels.h"
#include "weft/kernels/cpu/simd.h"

namespace weft::cpu {
namespace {

/// The softmax of a block of queries over the keys so far.
struct RunningSoftmax {
  RunningSoftmax() { std::ranges::fill(largest, -INFINITY); }

  /// Replaces `scores` by their weights, 2^(rate * score - largest), and sets `decay` to what the earlier weights
  /// must be multiplied by now that `largest` has grown.
  void absorb(View scores, float rate) {
    alignas(kCacheLine) float origin[kQueryBlock];
    std::ranges::fill(origin, -INFINITY);
    for (int64_t key = 0; key < scores.rows; ++key) {
      const float* const row = scores.row<float>(key);
      for_lanes(kQueryBlock, [&](int64_t i) { origin[i] = row[i] > origin[i] ? row[i] : origin[i]; });
    }
    for_lanes(kQueryBlock, [&](int64_t i) {
      const float grown = std::max(largest[i], rate * origin[i]);
      origin[i] = grown > -INFINITY ? grown : 0.0F;
      decay[i] = formulas::power_of_two(largest[i] - origin[i]);
      largest[i] = grown;
      sum[i] *= decay[i];
    });
    for (int64_t key = 0; key < scores.rows; ++key) {
      float* const row = scores.row<float>(key);
      for_lanes(kQueryBlock, [&](int64_t i) {
        row[i] = formulas::power_of_two(rate * row[i] - origin[i]);
        sum[i] += row[i];
      });
    }
  }

  alignas(kCacheLine) float largest[kQueryBlock];
  alignas(kCacheLine) float sum[kQueryBlock] = {};
  alignas(kCacheLine) float decay[kQueryBlock];
};

void scale_rows(View matrix, const float* factors) {
  for (int64_t row = 0; row < matrix.rows; ++row) {
    float* const values = matrix.row<float>(row);
    const float factor = factors[row];
    for_lanes(matrix.cols, [&](int64_t i) { values[i] *= factor; });
  }
}

/// One thread's buffers for the forward pass.
class AttentionForward {
 public:
  AttentionForward(const AttentionPlan& plan, Scratch& scratch)
      : plan_(plan),
        stage_(plan.stage(scratch)),
        keys_(Factor::packed(scratch, plan.seq(), plan.head_dim(), plan.dtype())),
        values_(Factor::packed(scratch, plan.head_dim(), plan.seq(), plan.dtype())),
        queries_(Factor::packed(scratch, kQueryBlock, plan.head_dim(), plan.dtype())),
        weights_(Factor::packed(scratch, kQueryBlock, kKeyBlock, plan.dtype())),
        scores_(scratch.matrix(kKeyBlock, kQueryBlock)),
        sums_(scratch.matrix(kQueryBlock, plan.padded_head_dim())) {}

  void set_keys(const View& k, const View& v) const {
    for_pieces({0, plan_.seq()}, kKeyBlock, [&](Range keys) {
      pack_rows(plan_.rotated(rows_of(k, keys), keys, stage_), keys_.after_lines(keys.begin));
    });
    pack_columns(v, values_);
  }

  void attend(const View& q, Range queries, const View& out, float* log_sum_exp) const {
    if (queries.size() < kQueryBlock)
      std::fill_n(queries_.data, queries_.address(kQueryBlock) - queries_.data, std::byte{});
    pack_rows(plan_.rotated(q, queries, stage_), queries_);
    RunningSoftmax softmax;
    const Range seen = plan_.keys_seen_by(queries);
    for_pieces(seen, kKeyBlock, [&](Range keys) {
      const bool first = keys.begin == seen.begin;
      const View scores = rows_of(scores_, {0, keys.size()});
      multiply(keys_.after_lines(keys.begin), queries_, plan_.head_dim(), scores);
      plan_.mask(scores, keys, queries);
      vectorized([&] {
        softmax.absorb(scores, plan_.scale() * formulas::kLog2E);
        if (!first) scale_rows(sums_, softmax.decay);
      });
      pack_columns(scores, weights_);
      multiply(weights_, values_.after_depth(keys.begin), keys.size(), accumulating(sums_, !first));
    });
    vectorized([&] {
      for_lanes(kQueryBlock, [&](int64_t i) { softmax.decay[i] = 1.0F / softmax.sum[i]; });
      scale_rows(sums_, softmax.decay);
    });
    store(out, sums_);
    for (int64_t i = 0; i < queries.size(); ++i) {
      log_sum_exp[i] = softmax.largest[i] * formulas::kLn2 + logf(softmax.sum[i]);
    }
  }

 private:
  const AttentionPlan& plan_;
  AttentionPlan::Stage stage_;
  Factor keys_;     ///< seq lines, head_dim deep
  Factor values_;   ///< head_dim lines, seq deep
  Factor queries_;  ///< kQueryBlock lines, head_dim deep
  Factor weights_;  ///< kQueryBlock lines, kKeyBlock deep
  View scores_;     ///< [kKeyBlock, kQueryBlock]
  View sums_;       ///< [kQueryBlock, head_dim]
};

}  // namespace

void CpuKernels::attention(View q, View k, View v, View rope_table, View out, View log_sum_exp,
                           AttentionOptions options) {
  if (q.size() == 0) return;
  const AttentionPlan plan(q, k, rope_table, options, workers_.threads());
  workers_.run(
      plan.tasks(), [&](Scratch& scratch) { return AttentionForward(plan, scratch); },
      [&](int64_t index, const AttentionForward& forward) {
        const AttentionPlan::Task task = plan.task(index);
        const auto kv_head = [&](const View& x) { return plan.head_of(x, task, task.kv_head, {0, plan.seq()}); };
        forward.set_keys(kv_head(k), kv_head(v));
        plan.for_query_blocks(task, [&](int64_t head, Range queries) {
          forward.attend(plan.head_of(q, task, head, queries), queries, plan.head_of(out, task, head, queries),
                         plan.statistics_of(log_sum_exp, task, head) + queries.begin);
        });
      });
}

}  // namespace weft::cpu
