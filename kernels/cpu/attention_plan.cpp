#include "weft/kernels/cpu/attention_plan.h"

#include <numeric>

#include "weft/kernels/cpu/rope.h"

namespace weft::detail::cpu {

AttentionPlan::AttentionPlan(const View& q, const View& k, const View& rope_table, const formulas::KeyLimits& limits,
                             const AttentionOptions& options, int threads)
    : options_(options),
      rope_table_(rope_table),
      limits_(limits),
      dtype_(factor_type(q.dtype)),
      sequences_(q.rows / options.seq),
      heads_(q.cols / options.head_dim),
      kv_heads_(k.cols / options.head_dim) {
  if (rope_table) check_positions(limits.positions, rope_table);
  // Each part packs the keys again, so take no more than share out evenly, or nearly so.
  const int64_t wholes = tasks();
  parts_ = std::min({threads / std::gcd(wholes, int64_t{threads}), ceil_div(int64_t{4} * threads, wholes),
                     ceil_div(seq(), query_block())});
}

View AttentionPlan::queries_of(const View& x, const Task& task, const Queries& queries) const {
  const int64_t first = task.sequence * seq();
  return block_of(x, {first + queries.block.queries.begin, first + queries.block.queries.end},
                  {queries.head * head_dim(), (queries.head + 1) * head_dim()});
}

View AttentionPlan::keys_of(const View& x, const Task& task) const {
  return block_of(x, {task.sequence * key_seq(), (task.sequence + 1) * key_seq()},
                  {task.kv_head * head_dim(), (task.kv_head + 1) * head_dim()});
}

View AttentionPlan::rotated(const View& head, const Task& task, int64_t first, const Stage& stage) const {
  if (!rope_table_) return head;
  const View floats = rotate_head(head, rope_table_, limits_.positions, {task.sequence * seq() + first}, stage.floats);
  if (dtype_ == DType::f32) return floats;
  const View rounded = rows_of(stage.rounded, {0, head.rows});
  store(rounded, floats);
  return rounded;
}

void AttentionPlan::store_unrotated(const View& out, const View& gradient, const Task& task, int64_t first) const {
  const View head = block_of(gradient, {0, out.rows}, {0, out.cols});
  const RopeOptions inverse{.first_token = task.sequence * seq() + first, .inverse = true};
  store(out, rope_table_ ? rotate_head(head, rope_table_, limits_.positions, inverse, head) : head);
}

}  // namespace weft::detail::cpu
