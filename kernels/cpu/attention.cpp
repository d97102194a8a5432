#include "weft/kernels/cpu/attention_plan.h"
#include "weft/kernels/cpu/cpu_kernels.h"
#include "weft/kernels/cpu/lookahead.h"
#include "weft/kernels/cpu/simd.h"

namespace weft::detail::cpu {
namespace {

/// The softmax of a block of queries over the keys so far.
struct RunningSoftmax {
  RunningSoftmax() { std::ranges::fill(origin, -INFINITY); }

  /// Two panels of queries give the processor two maxima and two sums to work on at once.
  static constexpr int64_t kLanes = 2 * kPanel;
  /// How far a weight's exponent may rise above zero before `origin` moves. It then seldom does.
  static constexpr float kSlack = 4;

  /// Replaces kLanes columns of `scores` by their weights, 2^(rate * score - origin), and sets `decay` to what the
  /// earlier weights must be multiplied by now that `origin` has moved.
  void absorb(View scores, int64_t first, float rate) {
    alignas(kCacheLine) float largest[kLanes];
    alignas(kCacheLine) float shift[kLanes];
    alignas(kCacheLine) float added[kLanes] = {};
    std::ranges::fill(largest, -INFINITY);
    for (int64_t key = 0; key < scores.rows; ++key) {
      const float* const row = scores.row<float>(key) + first;
      for_lanes(kLanes, [&](int64_t i) { largest[i] = larger(largest[i], row[i]); });
    }
    for_lanes(kLanes, [&](int64_t i) {
      const float before = origin[first + i], peak = rate * largest[i];
      const float after = peak > before + kSlack ? peak : before;
      shift[i] = after > -INFINITY ? after : 0.0F;
      decay[first + i] = formulas::power_of_two(before - shift[i]);
      origin[first + i] = after;
    });
    for (int64_t key = 0; key < scores.rows; ++key) {
      float* const row = scores.row<float>(key) + first;
      for_lanes(kLanes, [&](int64_t i) {
        row[i] = formulas::power_of_two(rate * row[i] - shift[i]);
        added[i] += row[i];
      });
    }
    for_lanes(kLanes, [&](int64_t i) { sum[first + i] = sum[first + i] * decay[first + i] + added[i]; });
  }

  alignas(kCacheLine) float origin[kQueryBlock];
  alignas(kCacheLine) float sum[kQueryBlock] = {};
  alignas(kCacheLine) float decay[kQueryBlock];
};

void scale_rows(View matrix, const float* factors) {
  for (int64_t row = 0; row < matrix.rows; ++row) {
    float* const values = matrix.row<float>(row);
    const float factor = factors[row];
    if (factor != 1) for_lanes(matrix.cols, [&](int64_t i) { values[i] *= factor; });
  }
}

/// One thread's buffers for the forward pass.
class AttentionForward {
 public:
  AttentionForward(const AttentionPlan& plan, Scratch& scratch)
      : plan_(plan),
        blocks_(plan.blocks(scratch)),
        stage_(plan.stage(scratch)),
        keys_(Factor::packed(scratch, plan.key_seq(), plan.head_dim(), plan.dtype())),
        values_(Factor::packed(scratch, plan.head_dim(), plan.key_seq(), plan.dtype())),
        queries_(Factor::packed(scratch, kQueryBlock, plan.head_dim(), plan.dtype())),
        weights_(Factor::packed(scratch, kQueryBlock, kKeyBlock, plan.dtype())),
        scores_(scratch.matrix(kKeyBlock, plan.query_block())),
        sums_(scratch.matrix(kQueryBlock, plan.padded_head_dim())) {}

  void run(const AttentionOperands<>& args, const AttentionPlan::Task& task) {
    blocks_.set_sequence(task.sequence);
    set_keys(task, plan_.keys_of(args.k, task), plan_.keys_of(args.v, task));
    plan_.for_query_blocks(
        task, blocks_, [&](const AttentionPlan::Queries& queries, const AttentionPlan::Queries& next) {
          const View out = plan_.queries_of(args.out, task, queries);
          Lookahead lookahead;
          lookahead.add_output(out);
          lookahead.add(plan_.queries_of(args.q, task, next));
          pack_rows(plan_.rotated(plan_.queries_of(args.q, task, queries), task, queries.block.queries.begin, stage_),
                    queries_);
          attend(queries.block, out, plan_.statistics_of(args.log_sum_exp, task, queries), lookahead);
        });
  }

 private:
  void set_keys(const AttentionPlan::Task& task, const View& k, const View& v) const {
    const Range used = blocks_.keys_in_use();
    for_pieces(used, kKeyBlock, [&](Range keys) {
      pack_rows(plan_.rotated(rows_of(k, keys), task, keys.begin, stage_), keys_.after_lines(keys.begin));
    });
    pack_columns(rows_of(v, used), values_.after_depth(used.begin));
  }

  /// For the queries that were packed last.
  void attend(const AttentionBlocks::Block& block, const View& out, float* log_sum_exp,
              const Lookahead& lookahead) const {
    const Range queries = block.queries;
    RunningSoftmax softmax;
    const View sums = rows_of(sums_, {0, queries.size()});
    const bool sees_keys = blocks_.for_key_blocks(block, [&](Range keys, bool first) {
      const View scores = block_of(scores_, {0, keys.size()}, {0, queries.size()});
      multiply(keys_.after_lines(keys.begin), queries_, plan_.head_dim(), scores,
               first ? lookahead.lines() : Addresses{});
      blocks_.mask(scores, block, keys);
      vectorized([&] {
        for (int64_t i = 0; i < queries.size(); i += RunningSoftmax::kLanes)
          softmax.absorb(scores, i, plan_.scale() * formulas::kLog2E);
        if (!first) scale_rows(sums, softmax.decay);
      });
      pack_columns(scores, weights_);
      multiply(weights_, values_.after_depth(keys.begin), keys.size(), accumulating(sums, !first));
    });
    if (!sees_keys) set_to_zero(sums);
    vectorized([&] {
      for_lanes(queries.size(),
                [&](int64_t i) { softmax.decay[i] = softmax.sum[i] == 0 ? 0.0F : 1.0F / softmax.sum[i]; });
      scale_rows(sums, softmax.decay);
    });
    store(out, sums);
    for (int64_t i = 0; i < queries.size(); ++i) {
      // For a query that sees no key, any finite value leaves the backward pass with probabilities of zero.
      log_sum_exp[i] = softmax.sum[i] == 0 ? 0.0F : softmax.origin[i] * formulas::kLn2 + logf(softmax.sum[i]);
    }
  }

  const AttentionPlan& plan_;
  AttentionBlocks blocks_;
  AttentionPlan::Stage stage_;
  Factor keys_;     ///< key_seq lines, head_dim deep
  Factor values_;   ///< head_dim lines, key_seq deep
  Factor queries_;  ///< kQueryBlock lines, head_dim deep
  Factor weights_;  ///< kQueryBlock lines, kKeyBlock deep
  View scores_;     ///< [kKeyBlock, kQueryBlock]
  View sums_;       ///< [kQueryBlock, head_dim]
};

}  // namespace

void CpuKernels::attention(const AttentionOperands<>& args, AttentionOptions options) {
  if (args.q.size() == 0) return;
  const AttentionPlan plan(args.q, args.k, args.rope_table, {args.first_key, args.end_key, args.positions}, options,
                           workers_.threads());
  workers_.run(
      plan.tasks(), [&](Scratch& scratch) { return AttentionForward(plan, scratch); },
      [&](int64_t index, AttentionForward forward) { forward.run(args, plan.task(index)); });
}

}  // namespace weft::detail::cpu
