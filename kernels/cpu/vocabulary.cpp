#include <array>

#include "weft/kernels/cpu/cpu_kernels.h"
#include "weft/kernels/cpu/rows.h"
#include "weft/kernels/cpu/simd.h"
#include "weft/kernels/row_formulas.h"
#include "weft/runtime/error.h"

namespace weft::detail::cpu {
namespace {

int64_t id_at(const View& ids, int64_t row) { return *ids.row<int32_t>(row); }
bool holds(Range range, int64_t index) { return range.begin <= index && index < range.end; }

void check_ids(const char* what, const View& ids, int64_t least, VocabularyShard shard) {
  for (int64_t row = 0; row < ids.rows; ++row) {
    if (!holds({least, shard.size}, id_at(ids, row))) {
      fail("{} {} is outside the vocabulary of {}; use data made with this model's tokenizer.", what, id_at(ids, row),
           shard.size);
    }
  }
}

void check_tokens(const View& ids, VocabularyShard shard) { check_ids("token id", ids, 0, shard); }
void check_targets(const View& ids, VocabularyShard shard) { check_ids("target", ids, INT32_MIN, shard); }

void store_row(const View& from, int64_t from_row, const View& to, int64_t to_row) {
  RunBuffer buffer;
  for_pieces({0, to.cols}, kRun,
             [&](Range cols) { store(to, to_row, cols, load(from, from_row, cols, buffer.values)); });
}

/// `target` counts from the first of the `logits`, and need not be among them.
formulas::LogitSummary summarize_run(const float* logits, int64_t count, int64_t target) {
  const float largest = largest_of(count, [&](int64_t i) { return logits[i]; });
  const float origin = largest > -INFINITY ? largest : 0.0F;
  return {largest, sum_of(count, [&](int64_t i) { return formulas::exponential(logits[i] - origin); }),
          holds({0, count}, target) ? logits[target] : 0.0F};
}

formulas::LogitSummary summarize_row(const View& logits, int64_t row, int64_t target) {
  formulas::LogitSummary summary{-INFINITY, 0, 0};
  vectorized([&] {
    constexpr int64_t kLongRun = 8 * kRun;  // Spreads the cost of the reductions across lanes.
    alignas(kCacheLine) float buffer[kLongRun];
    for_pieces({0, logits.cols}, kLongRun, [&](Range cols) {
      summary = merge(summary, summarize_run(load(logits, row, cols, buffer), cols.size(), target - cols.begin));
    });
  });
  return summary;
}

}  // namespace

void CpuKernels::embedding(const EmbeddingOperands<>& args, VocabularyShard shard) {
  check_tokens(args.ids, shard);
  workers_.split(args.out.rows, args.out.cols, [&](Range rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const int64_t local = id_at(args.ids, row) - shard.first;
      holds({0, args.table.rows}, local) ? store_row(args.table, local, args.out, row)
                                         : set_to_zero(rows_of(args.out, {row, row + 1}));
    }
  });
}

void CpuKernels::embedding_backward(const EmbeddingBackwardOperands<>& args, VocabularyShard shard) {
  check_tokens(args.ids, shard);
  // Each task owns some of the table's rows, and adds to them in the order of the tokens.
  workers_.split(args.grad_table.rows, args.grad_table.cols, [&](Range owned) {
    if (!args.grad_table.accumulate) set_to_zero(rows_of(args.grad_table, owned));
    for (int64_t row = 0; row < args.ids.rows; ++row) {
      const int64_t id = id_at(args.ids, row), local = id - shard.first;
      if (holds(owned, local) && id != shard.padding_id)
        store_row(args.grad_out, row, accumulating(args.grad_table), local);
    }
  });
}

void CpuKernels::pack_targets(const PackTargetsOperands<>& args) {
  count({.in = args.targets, .out = args.count}, {.non_negative = true});
  int32_t front = 0, back = *args.count.row<int32_t>(0);
  for (int32_t row = 0; row < args.targets.rows; ++row) {
    formulas::place_target(args, row, id_at(args.targets, row) >= 0 ? front++ : back++);
  }
}

void CpuKernels::logit_statistics(const LogitStatisticsOperands<>& args, VocabularyShard shard) {
  check_targets(args.targets, shard);
  workers_.split(args.targets.rows, args.logits.cols, [&](Range rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const int64_t target = id_at(args.targets, row);
      const formulas::LogitSummary summary =
          target < 0 ? formulas::LogitSummary{} : summarize_row(args.logits, row, target - shard.first);
      std::ranges::copy(std::array{summary.largest, summary.sum, summary.target_logit},
                        args.statistics.row<float>(row));
    }
  });
}

void CpuKernels::cross_entropy(const CrossEntropyOperands<>& args, VocabularyShard shard) {
  check_targets(args.targets, shard);
  const auto write_gradient = [&](int64_t row, formulas::LogitSummary summary) {
    const int64_t target = id_at(args.targets, row) - shard.first;
    const float scale = *args.grad_loss.row<float>(args.grad_loss.rows == 1 ? 0 : row);
    RunBuffer buffer;
    for_pieces({0, args.logits.cols}, kRun, [&](Range cols) {
      const float* const from = load(args.logits, row, cols, buffer.values);
      float* const to = destination(args.grad_logits, row, cols, buffer.values);
      const bool has_target = holds(cols, target);
      const float target_logit = has_target ? from[target - cols.begin] : 0.0F;
      for_lanes(cols.size(), [&](int64_t i) { to[i] = cross_entropy_grad(summary, from[i], false, scale); });
      if (has_target) to[target - cols.begin] = cross_entropy_grad(summary, target_logit, true, scale);
      store(args.grad_logits, row, cols, to);
    });
  };
  workers_.split(args.targets.rows, args.statistics ? args.grad_logits.cols + 1 : args.logits.cols, [&](Range rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const int64_t target = id_at(args.targets, row);
      if (target < 0) {
        *args.losses.row<float>(row) = 0;
        if (args.grad_logits) set_to_zero(rows_of(args.grad_logits, {row, row + 1}));
        continue;
      }
      const formulas::LogitSummary summary = args.statistics
                                                 ? formulas::summarize(args.statistics, row, args.targets.rows)
                                                 : summarize_row(args.logits, row, target - shard.first);
      *args.losses.row<float>(row) = summary.loss();
      if (args.grad_logits) vectorized([&] { write_gradient(row, summary); });
    }
  });
}

}  // namespace weft::detail::cpu
