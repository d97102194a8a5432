#include "weft/kernels/cpu/attention_plan.h"
#include "weft/kernels/cpu/cpu_kernels.h"
#include "weft/kernels/cpu/lookahead.h"
#include "weft/kernels/cpu/simd.h"

namespace weft::detail::cpu {
namespace {

/// One head's block of queries, in each operand.
struct QueryBlock {
  AttentionBlocks::Block place;
  View q;
  View out;
  View grad_out;
  View grad_q;
  const float* log_sum_exp;
};

/// What the softmax's gradient needs of each query in a block.
struct SoftmaxGradient {
  /// Replaces `scores` by their probabilities, and the probabilities' gradients, `grads`, by the scores'.
  void apply(View scores, View grads, float scale) const {
    const int64_t width = round_up(scores.cols, kPanel);
    const float rate = scale * formulas::kLog2E;
    for (int64_t key = 0; key < scores.rows; ++key) {
      float* const p = scores.row<float>(key);
      float* const grad = grads.row<float>(key);
      for_lanes(width, [&](int64_t i) {
        const float probability = formulas::power_of_two(rate * p[i] - log2_sum[i]);
        p[i] = probability;
        grad[i] = scale * formulas::score_gradient(probability, grad[i], mean_grad[i]);
      });
    }
  }

  alignas(kCacheLine) float log2_sum[kQueryBlock] = {};
  alignas(kCacheLine) float mean_grad[kQueryBlock] = {};  ///< Of the probabilities' gradients: grad_out · out.
};

/// A matrix packed for both of the products that it is in.
struct TwoWayFactor {
  TwoWayFactor(Scratch& scratch, int64_t rows, int64_t cols, DType dtype)
      : by_rows(Factor::packed(scratch, rows, cols, dtype)), by_columns(Factor::packed(scratch, cols, rows, dtype)) {}

  void pack(const View& source, int64_t first_row = 0) const {
    pack_rows(source, by_rows.after_lines(first_row));
    pack_columns(source, by_columns.after_depth(first_row));
  }

  Factor by_rows;
  Factor by_columns;
};

/// The rows of a task's sums: dK of the rotated keys, then dV, each in whole strips.
int64_t rows_of_sums(const AttentionPlan& plan) { return 2 * round_up(plan.key_seq(), kStrip); }
Range value_rows(const View& sums, Range keys) { return {sums.rows / 2 + keys.begin, sums.rows / 2 + keys.end}; }

/// One thread's buffers for the backward pass.
class AttentionBackward {
 public:
  AttentionBackward(const AttentionPlan& plan, Scratch& scratch)
      : plan_(plan),
        blocks_(plan.blocks(scratch)),
        stage_(plan.stage(scratch)),
        keys_(scratch, plan.key_seq(), plan.head_dim(), plan.dtype()),
        values_(Factor::packed(scratch, plan.key_seq(), plan.head_dim(), plan.dtype())),
        queries_(scratch, kQueryBlock, plan.head_dim(), plan.dtype()),
        grad_out_(scratch, kQueryBlock, plan.head_dim(), plan.dtype()),
        scores_(scratch.matrix(kKeyBlock, plan.query_block())),
        grad_scores_(scratch.matrix(kKeyBlock, plan.query_block())),
        rounded_(scratch.matrix(kKeyBlock, plan.query_block(), DType::bf16)),
        grad_by_query_(Factor::packed(scratch, kQueryBlock, kKeyBlock, plan.dtype())),
        grad_q_(scratch.matrix(kQueryBlock, plan.padded_head_dim())),
        own_sums_(scratch.matrix(plan.parts() == 1 ? rows_of_sums(plan) : 0, plan.padded_head_dim())) {}

  const View& own_sums() const { return own_sums_; }

  /// Writes grad_q for the task's queries, and their share of dK and dV to `sums`.
  void run(const AttentionBackwardOperands<>& args, const AttentionPlan::Task& task, const View& sums) {
    set_to_zero(sums);
    blocks_.set_sequence(task.sequence);
    set_keys(task, plan_.keys_of(args.k, task), plan_.keys_of(args.v, task));
    plan_.for_query_blocks(task, blocks_,
                           [&](const AttentionPlan::Queries& queries, const AttentionPlan::Queries& next) {
                             const auto block = [&](const View& x) { return plan_.queries_of(x, task, queries); };
                             Lookahead lookahead;
                             lookahead.add_output(block(args.grad_q));
                             for (const View& x : {args.q, args.grad_out, args.out})
                               lookahead.add(plan_.queries_of(x, task, next));
                             differentiate(task,
                                           {queries.block, block(args.q), block(args.out), block(args.grad_out),
                                            block(args.grad_q), plan_.statistics_of(args.log_sum_exp, task, queries)},
                                           sums, lookahead);
                           });
  }

 private:
  void set_keys(const AttentionPlan::Task& task, const View& k, const View& v) const {
    const Range used = blocks_.keys_in_use();
    for_pieces(used, kKeyBlock,
               [&](Range keys) { keys_.pack(plan_.rotated(rows_of(k, keys), task, keys.begin, stage_), keys.begin); });
    pack_rows(rows_of(v, used), values_.after_lines(used.begin));
  }

  /// Writes the block's grad_q, and adds its share of dK and dV to `sums`.
  void differentiate(const AttentionPlan::Task& task, const QueryBlock& block, const View& sums,
                     const Lookahead& lookahead) const {
    const Range queries = block.place.queries;
    queries_.pack(plan_.rotated(block.q, task, queries.begin, stage_));
    grad_out_.pack(block.grad_out);
    const SoftmaxGradient softmax = softmax_gradient(block);
    const bool sees_keys = blocks_.for_key_blocks(block.place, [&](Range keys, bool first) {
      const View scores = block_of(scores_, {0, keys.size()}, {0, queries.size()});
      const View grads = block_of(grad_scores_, {0, keys.size()}, {0, queries.size()});
      multiply(keys_.by_rows.after_lines(keys.begin), queries_.by_rows, plan_.head_dim(), scores,
               first ? lookahead.lines() : Addresses{});
      multiply(values_.after_lines(keys.begin), grad_out_.by_rows, plan_.head_dim(), grads);
      blocks_.mask(scores, block.place, keys);
      vectorized([&] { softmax.apply(scores, grads, plan_.scale()); });
      multiply(by_key(scores), grad_out_.by_columns, queries.size(),
               accumulating(rows_of(sums, value_rows(sums, keys))));
      multiply(by_key(grads), queries_.by_columns, queries.size(), accumulating(rows_of(sums, keys)));
      pack_columns(grads, grad_by_query_);
      multiply(grad_by_query_, keys_.by_columns.after_depth(keys.begin), keys.size(),
               accumulating(rows_of(grad_q_, {0, queries.size()}), !first));
    });
    if (!sees_keys) set_to_zero(grad_q_);
    plan_.store_unrotated(block.grad_q, grad_q_, task, queries.begin);
  }

  SoftmaxGradient softmax_gradient(const QueryBlock& block) const {
    SoftmaxGradient result;
    const View out = load(block.out, stage_.floats);
    const View grad_out = load(block.grad_out, grad_q_);
    vectorized([&] {
      for (int64_t query = 0; query < out.rows; ++query) {
        const float* const values = out.row<float>(query);
        const float* const grad = grad_out.row<float>(query);
        result.mean_grad[query] = sum_of(out.cols, [&](int64_t i) { return values[i] * grad[i]; });
        result.log2_sum[query] = block.log_sum_exp[query] * formulas::kLog2E;
      }
    });
    return result;
  }

  /// A block of scores as a left factor with a line for each key.
  Factor by_key(const View& block) const {
    if (plan_.dtype() == DType::f32) return Factor::in_place(block);
    store(block_of(rounded_, {0, block.rows}, {0, round_up(block.cols, kPanel)}), block);
    return Factor::in_place(rounded_);
  }

  const AttentionPlan& plan_;
  AttentionBlocks blocks_;
  AttentionPlan::Stage stage_;
  TwoWayFactor keys_;
  Factor values_;  ///< key_seq lines, head_dim deep
  TwoWayFactor queries_;
  TwoWayFactor grad_out_;
  View scores_;  ///< [kKeyBlock, kQueryBlock], like the next two
  View grad_scores_;
  View rounded_;
  Factor grad_by_query_;  ///< kQueryBlock lines, kKeyBlock deep
  View grad_q_;           ///< [kQueryBlock, head_dim]
  View own_sums_;
};

}  // namespace

void CpuKernels::attention_backward(const AttentionBackwardOperands<>& args, AttentionOptions options) {
  if (args.k.size() == 0) return;
  const AttentionPlan plan(args.q, args.k, args.rope_table, {args.first_key, args.end_key, args.positions}, options,
                           workers_.threads());
  const auto finish = [&](const AttentionPlan::Task& task, const View& sums) {
    plan.store_unrotated(plan.keys_of(args.grad_k, task), sums, task, 0);
    store(plan.keys_of(args.grad_v, task), rows_of(sums, value_rows(sums, {0, plan.key_seq()})));
  };

  // The parts of one KV head keep separate sums, which are then added in order.
  const int64_t rows = rows_of_sums(plan);
  const View shared = workers_.shared_matrix(plan.parts() > 1 ? plan.tasks() * rows : 0, plan.padded_head_dim());
  const auto shared_sums = [&](int64_t index) { return rows_of(shared, {index * rows, (index + 1) * rows}); };

  workers_.run(
      plan.tasks(), [&](Scratch& scratch) { return AttentionBackward(plan, scratch); },
      [&](int64_t index, AttentionBackward backward) {
        const AttentionPlan::Task task = plan.task(index);
        const View sums = plan.parts() > 1 ? shared_sums(index) : backward.own_sums();
        backward.run(args, task, sums);
        if (plan.parts() == 1) finish(task, sums);
      });
  if (plan.parts() == 1) return;

  workers_.run(plan.tasks() / plan.parts(), [&](int64_t whole) {
    const int64_t first = whole * plan.parts();
    for (int64_t part = 1; part < plan.parts(); ++part) {
      store(accumulating(shared_sums(first)), shared_sums(first + part));
    }
    finish(plan.task(first), shared_sums(first));
  });
}

}  // namespace weft::detail::cpu
