#include "weft/kernels/cpu/attention_plan.h"
#include "weft/kernels/cpu/cpu_kernels.h"
#include "weft/kernels/cpu/lookahead.h"
#include "weft/kernels/cpu/simd.h"

namespace weft::detail::cpu {
namespace {

/// The softmax of a block of queries over the keys so far.
struct RunningSoftmax {
  RunningSoftmax() { std::ranges::fill(largest, -INFINITY); }

  /// Replaces a panel of `scores` by their weights, 2^(rate * score - largest), and sets `decay` to what the earlier
  /// weights must be multiplied by now that `largest` has grown.
  void absorb(View scores, int64_t first, float rate) {
    alignas(kCacheLine) float origin[kPanel];
    alignas(kCacheLine) float added[kPanel] = {};
    std::ranges::fill(origin, -INFINITY);
    for (int64_t key = 0; key < scores.rows; ++key) {
      const float* const row = scores.row<float>(key) + first;
      for_lanes(kPanel, [&](int64_t i) { origin[i] = larger(origin[i], row[i]); });
    }
    for_lanes(kPanel, [&](int64_t i) {
      const float grown = larger(largest[first + i], rate * origin[i]);
      origin[i] = grown > -INFINITY ? grown : 0.0F;
      decay[first + i] = formulas::power_of_two(largest[first + i] - origin[i]);
      largest[first + i] = grown;
    });
    for (int64_t key = 0; key < scores.rows; ++key) {
      float* const row = scores.row<float>(key) + first;
      for_lanes(kPanel, [&](int64_t i) {
        row[i] = formulas::power_of_two(rate * row[i] - origin[i]);
        added[i] += row[i];
      });
    }
    for_lanes(kPanel, [&](int64_t i) { sum[first + i] = sum[first + i] * decay[first + i] + added[i]; });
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
        scores_(scratch.matrix(kKeyBlock, plan.query_block())),
        sums_(scratch.matrix(kQueryBlock, plan.padded_head_dim())) {}

  void set_keys(const View& k, const View& v) const {
    for_pieces({0, plan_.seq()}, kKeyBlock, [&](Range keys) {
      pack_rows(plan_.rotated(rows_of(k, keys), keys, stage_), keys_.after_lines(keys.begin));
    });
    pack_columns(v, values_);
  }

  void attend(const View& q, Range queries, const View& out, float* log_sum_exp, const Lookahead& lookahead) const {
    pack_rows(plan_.rotated(q, queries, stage_), queries_);
    RunningSoftmax softmax;
    const View sums = rows_of(sums_, {0, queries.size()});
    const Range seen = plan_.keys_seen_by(queries);
    for_pieces(seen, kKeyBlock, [&](Range keys) {
      const bool first = keys.begin == seen.begin;
      const View scores = block_of(scores_, {0, keys.size()}, {0, queries.size()});
      multiply(keys_.after_lines(keys.begin), queries_, plan_.head_dim(), scores,
               first ? lookahead.lines() : Addresses{});
      plan_.mask(scores, keys, queries);
      vectorized([&] {
        for (int64_t i = 0; i < queries.size(); i += kPanel)
          softmax.absorb(scores, i, plan_.scale() * formulas::kLog2E);
        if (!first) scale_rows(sums, softmax.decay);
      });
      pack_columns(scores, weights_);
      multiply(weights_, values_.after_depth(keys.begin), keys.size(), accumulating(sums, !first));
    });
    vectorized([&] {
      for_lanes(queries.size(), [&](int64_t i) { softmax.decay[i] = 1.0F / softmax.sum[i]; });
      scale_rows(sums, softmax.decay);
    });
    store(out, sums);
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

void CpuKernels::attention(const AttentionOperands<>& args, AttentionOptions options) {
  if (args.q.size() == 0) return;
  const AttentionPlan plan(args.q, args.k, args.rope_table, options, workers_.threads());
  workers_.run(
      plan.tasks(), [&](Scratch& scratch) { return AttentionForward(plan, scratch); },
      [&](int64_t index, const AttentionForward& forward) {
        const AttentionPlan::Task task = plan.task(index);
        const auto kv_head = [&](const View& x) { return plan.head_of(x, task, task.kv_head, {0, plan.seq()}); };
        forward.set_keys(kv_head(args.k), kv_head(args.v));
        plan.for_query_blocks(task, [&](AttentionPlan::Queries queries, AttentionPlan::Queries next) {
          Lookahead lookahead;
          lookahead.add(plan.head_of(args.out, task, queries));
          lookahead.add(plan.head_of(args.q, task, next));
          forward.attend(plan.head_of(args.q, task, queries), queries.positions, plan.head_of(args.out, task, queries),
                         plan.statistics_of(args.log_sum_exp, task, queries), lookahead);
        });
      });
}

}  // namespace weft::detail::cpu
