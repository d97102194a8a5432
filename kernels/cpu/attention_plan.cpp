#include "weft/kernels/cpu/attention_plan.h"

#include <numeric>

#include "weft/kernels/cpu/rope.h"
#include "weft/kernels/cpu/simd.h"

namespace weft::detail::cpu {

AttentionPlan::AttentionPlan(const View& q, const View& k, const View& rope_table, const AttentionOptions& options,
                             int threads)
    : options_(options),
      rope_table_(rope_table),
      dtype_(factor_type(q.dtype)),
      sequences_(q.rows / options.seq),
      heads_(q.cols / options.head_dim),
      kv_heads_(k.cols / options.head_dim),
      // Half of a block on the diagonal is masked, which matters more than its size where sequences are short.
      query_block_(options.seq <= 512 ? kQueryBlock / 2 : kQueryBlock) {
  // Each part packs the keys again, so take no more than share out evenly, or nearly so.
  const int64_t wholes = tasks();
  parts_ = std::min({threads / std::gcd(wholes, int64_t{threads}), ceil_div(int64_t{4} * threads, wholes),
                     ceil_div(seq(), query_block_)});
}

Range AttentionPlan::keys_seen_by(Range queries) const {
  return {formulas::keys_seen_by(options_, queries.begin).begin / kPanel * kPanel,
          formulas::keys_seen_by(options_, queries.end - 1).end};
}

void AttentionPlan::mask(const View& scores, Range keys, Range queries) const {
  const auto mask_keys = [&, options = options_](Range masked) {
    const auto width = static_cast<int32_t>(round_up(queries.size(), kPanel));
    for (int64_t key = std::max(masked.begin, keys.begin); key < std::min(masked.end, keys.end); ++key) {
      const formulas::Interval seeing = formulas::queries_seeing(options, key);
      const auto begin = static_cast<int32_t>(seeing.begin - queries.begin);
      const auto end = static_cast<int32_t>(seeing.end - queries.begin);
      float* const row = scores.row<float>(key - keys.begin);
#pragma omp simd
      for (int32_t i = 0; i < width; ++i) row[i] = begin <= i && i < end ? row[i] : -INFINITY;
    }
  };
  vectorized([&] {
    mask_keys({0, formulas::keys_seen_by(options_, queries.end - 1).begin});
    mask_keys({formulas::keys_seen_by(options_, queries.begin).end, seq()});
  });
}

View AttentionPlan::head_of(const View& x, const Task& task, int64_t head, Range positions) const {
  const int64_t first = task.sequence * seq();
  return block_of(x, {first + positions.begin, first + positions.end}, {head * head_dim(), (head + 1) * head_dim()});
}

View AttentionPlan::rotated(const View& head, Range positions, const Stage& stage) const {
  if (!rope_table_) return head;
  const View floats = rotate_head(head, rope_table_, {.first_token = positions.begin}, stage.floats);
  if (dtype_ == DType::f32) return floats;
  const View rounded = rows_of(stage.rounded, {0, head.rows});
  store(rounded, floats);
  return rounded;
}

void AttentionPlan::store_unrotated(const View& out, const View& gradient, Range positions) const {
  const View head = block_of(gradient, {0, out.rows}, {0, out.cols});
  store(out,
        rope_table_ ? rotate_head(head, rope_table_, {.first_token = positions.begin, .inverse = true}, head) : head);
}

}  // namespace weft::detail::cpu
