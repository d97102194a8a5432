#pragma once

#include "weft/kernels/cpu/panels.h"
#include "weft/kernels/row_formulas.h"

// Blocked attention. A task packs one KV head of one sequence, then passes each block of queries over the blocks of
// keys that it sees. A block of scores has a row for each key and a column for each query, so that a query's softmax
// stays in one lane of a vector.

namespace weft::detail::cpu {

inline constexpr int64_t kKeyBlock = 64;
inline constexpr int64_t kQueryBlock = 64;  ///< At most.

/// The shapes of one call, its cutting into tasks, and the steps that forward and backward share.
class AttentionPlan {
 public:
  struct Task {
    int64_t sequence;
    int64_t kv_head;
    int64_t part;  ///< Where there are too few KV heads for the threads, each one's queries are dealt to `parts()`.
  };

  struct Queries {
    int64_t head;
    Range positions;
  };

  /// Room to rotate a block of one head.
  struct Stage {
    View floats;
    View rounded;
  };

  AttentionPlan(const View& q, const View& k, const View& rope_table, const AttentionOptions& options, int threads);

  int64_t seq() const { return options_.seq; }
  int64_t head_dim() const { return options_.head_dim; }
  int64_t padded_head_dim() const { return round_up(head_dim(), kPanel); }
  float scale() const { return formulas::score_scale(options_); }
  int64_t query_block() const { return query_block_; }
  DType dtype() const { return dtype_; }  ///< Of the factors.

  int64_t parts() const { return parts_; }
  int64_t tasks() const { return sequences_ * kv_heads_ * parts_; }
  Task task(int64_t index) const { return {index / parts_ / kv_heads_, index / parts_ % kv_heads_, index % parts_}; }

  Stage stage(Scratch& scratch) const {
    constexpr int64_t kRows = std::max(kKeyBlock, kQueryBlock);
    return {scratch.matrix(kRows, head_dim()), scratch.matrix(kRows, head_dim(), DType::bf16)};
  }

  /// Calls body(block, next) for each of the task's blocks of queries. After the last, `next` has no positions.
  template <class Body>
  void for_query_blocks(const Task& task, const Body& body) const {
    const formulas::Interval heads = formulas::heads_reading(options_, task.kv_head, heads_);
    if (heads.empty()) return;
    const int64_t count = heads.end - heads.begin;
    const auto block = [&](int64_t index) {
      const int64_t begin = std::min(seq(), index / count * query_block_);
      return Queries{heads.begin + index % count, {begin, std::min(seq(), begin + query_block_)}};
    };
    for (int64_t index = task.part; block(index).positions.size() > 0; index += parts_) {
      body(block(index), block(index + parts_));
    }
  }

  /// The keys that any of `queries` sees, from the start of a panel.
  Range keys_seen_by(Range queries) const;

  /// Sets the scores to -inf where the query does not see the key.
  void mask(const View& scores, Range keys, Range queries) const;

  /// One head of `x` at some positions of the task's sequence.
  View head_of(const View& x, const Task& task, int64_t head, Range positions) const;
  /// `head`, whose rows are at `positions`, rotated into `stage` if there is a table.
  View rotated(const View& head, Range positions, const Stage& stage) const;
  /// Writes the f32 gradient of a rotated head, which it overwrites, as that of the head itself.
  void store_unrotated(const View& out, const View& gradient, Range positions) const;

  View head_of(const View& x, const Task& task, Queries queries) const {
    return head_of(x, task, queries.head, queries.positions);
  }
  float* statistics_of(const View& log_sum_exp, const Task& task, Queries queries) const {
    return log_sum_exp.row<float>(0) + (task.sequence * heads_ + queries.head) * seq() + queries.positions.begin;
  }

 private:
  AttentionOptions options_;
  View rope_table_;
  DType dtype_;
  int64_t sequences_;
  int64_t heads_;
  int64_t kv_heads_;
  int64_t query_block_;
  int64_t parts_ = 1;
};

}  // namespace weft::detail::cpu
