#pragma once

#include "weft/kernels/cpu/attention_blocks.h"

// Blocked attention. A task packs one KV head of one sequence, then passes each block of queries over the blocks of
// keys that it sees. A block of scores has a row for each key and a column for each query, so that a query's softmax
// stays in one lane of a vector.

namespace weft::detail::cpu {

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
    AttentionBlocks::Block block;
  };

  /// Room to rotate a block of one head.
  struct Stage {
    View floats;
    View rounded;
  };

  AttentionPlan(const View& q, const View& k, const View& rope_table, const formulas::KeyLimits& limits,
                const AttentionOptions& options, int threads);

  int64_t seq() const { return options_.seq; }
  int64_t key_seq() const { return options_.keys(); }
  int64_t head_dim() const { return options_.head_dim; }
  int64_t padded_head_dim() const { return round_up(head_dim(), kPanel); }
  float scale() const { return formulas::score_scale(options_); }
  int64_t query_block() const { return query_block_for(options_, key_seq()); }  ///< At most.
  DType dtype() const { return dtype_; }                                        ///< Of the factors.

  int64_t parts() const { return parts_; }
  int64_t tasks() const { return sequences_ * kv_heads_ * parts_; }
  Task task(int64_t index) const { return {index / parts_ / kv_heads_, index / parts_ % kv_heads_, index % parts_}; }

  Stage stage(Scratch& scratch) const {
    constexpr int64_t kRows = std::max(kKeyBlock, kQueryBlock);
    return {scratch.matrix(kRows, head_dim()), scratch.matrix(kRows, head_dim(), DType::bf16)};
  }

  AttentionBlocks blocks(Scratch& scratch) const { return {options_, limits_, scratch}; }

  /// Calls body(queries, next) for each of the task's blocks of queries. After the last, `next` is empty.
  template <class Body>
  void for_query_blocks(const Task& task, const AttentionBlocks& blocks, const Body& body) const {
    const formulas::Interval heads = formulas::heads_reading(options_, task.kv_head, heads_);
    if (heads.empty()) return;
    const int64_t count = heads.end - heads.begin;
    const auto at = [&](int64_t index) { return Queries{heads.begin + index % count, blocks[index / count]}; };
    for (int64_t index = task.part; at(index).block.queries.size() > 0; index += parts_) {
      body(at(index), at(index + parts_));
    }
  }

  /// Some queries of the task's sequence, in an operand that is shaped like q.
  View queries_of(const View& x, const Task& task, const Queries& queries) const;
  /// The task's KV head and sequence, in an operand that is shaped like k.
  View keys_of(const View& x, const Task& task) const;
  float* statistics_of(const View& log_sum_exp, const Task& task, const Queries& queries) const {
    return log_sum_exp.row<float>(0) + (task.sequence * heads_ + queries.head) * seq() + queries.block.queries.begin;
  }

  /// `head`, which starts at token `first` of the task's sequence, rotated into `stage` if there is a table.
  View rotated(const View& head, const Task& task, int64_t first, const Stage& stage) const;
  /// Writes the f32 gradient of a rotated head, which it overwrites, as that of the head itself.
  void store_unrotated(const View& out, const View& gradient, const Task& task, int64_t first) const;

 private:
  AttentionOptions options_;
  View rope_table_;
  formulas::KeyLimits limits_;
  DType dtype_;
  int64_t sequences_;
  int64_t heads_;
  int64_t kv_heads_;
  int64_t parts_ = 1;
};

}  // namespace weft::detail::cpu
