#pragma once

#include "weft/kernels/kernels.h"

// The arithmetic and indexing of the kernels that work along rows, written once for every back end.

namespace weft::formulas {

WEFT_HOST_DEVICE inline float inverse_rms(float mean_square, float epsilon) {
  return reciprocal_root(mean_square + epsilon);
}

WEFT_HOST_DEVICE inline float rms_norm(float x, float weight, float inverse_rms) { return x * inverse_rms * weight; }

/// One element's share of the weight's gradient. Times the weight, its mean over a run is the run's `projection`.
WEFT_HOST_DEVICE inline float rms_norm_grad_weight(float grad, float x, float inverse_rms) {
  return grad * x * inverse_rms;
}

/// `drift` is the mean of grad * weight over a run that was centred, and otherwise zero.
WEFT_HOST_DEVICE inline float rms_norm_grad_x(float grad, float x, float weight, float inverse_rms, float projection,
                                              float drift) {
  return inverse_rms * (grad * weight - x * inverse_rms * projection - drift);
}

/// Turns elements i and i + D/2 of a head. The inverse, which is also the gradient, takes the negated sine.
WEFT_HOST_DEVICE inline Values<2> rotate(float first, float second, float cosine, float sine) {
  return {first * cosine - second * sine, second * cosine + first * sine};
}

WEFT_HOST_DEVICE inline float score_scale(const AttentionOptions& options) {
  return options.scale > 0 ? options.scale : 1.0F / sqrtf(static_cast<float>(options.head_dim));
}

/// The head of k and v that a head of q reads. Both count from the operands' first column.
WEFT_HOST_DEVICE inline int64_t kv_head_of(const AttentionOptions& options, int64_t head) {
  return (options.first_head + head) / options.group - options.first_kv_head;
}

/// From `begin` up to but not including `end`.
struct Interval {
  int64_t begin;
  int64_t end;

  WEFT_HOST_DEVICE bool contains(int64_t index) const { return begin <= index && index < end; }
  WEFT_HOST_DEVICE bool empty() const { return end <= begin; }
  WEFT_HOST_DEVICE Interval overlap(Interval other) const {
    return {begin > other.begin ? begin : other.begin, end < other.end ? end : other.end};
  }
  WEFT_HOST_DEVICE Interval within(int64_t count) const { return overlap({0, count}); }
  /// The shortest interval that covers both.
  WEFT_HOST_DEVICE Interval hull(Interval other) const {
    if (empty() || other.empty()) return empty() ? other : *this;
    return {begin < other.begin ? begin : other.begin, end > other.end ? end : other.end};
  }
};

/// Those of q's `heads` that read a head of k and v. There may be none.
WEFT_HOST_DEVICE inline Interval heads_reading(const AttentionOptions& options, int64_t kv_head, int64_t heads) {
  const int64_t first = (options.first_kv_head + kv_head) * options.group - options.first_head;
  return Interval{first, first + options.group}.within(heads);
}

/// The gradient of a score, before its scale. `grad` is that of its probability, and `mean_grad` the mean of those over
/// the query's keys. A masked key's `grad` may have overflowed, and must not turn its zero into NaN.
WEFT_HOST_DEVICE inline float score_gradient(float probability, float grad, float mean_grad) {
  const float difference = grad - mean_grad;
  return probability * (probability == 0 ? 0.0F : difference);
}

/// What the loss needs of a row of logits over the whole vocabulary.
struct LogitSummary {
  float largest;
  float sum;  ///< Of exp(logit - largest).
  float target_logit;

  WEFT_HOST_DEVICE float loss() const { return logf(sum) + (largest - target_logit); }
  WEFT_HOST_DEVICE float probability(float logit) const { return exponential(logit - largest) * reciprocal(sum); }
};

/// The summary of two parts of a row. A part with no logits is {-inf, 0, 0}.
WEFT_HOST_DEVICE inline LogitSummary merge(LogitSummary a, LogitSummary b) {
  const Values<2> merged = MergeLogits{}(a.largest, a.sum, b.largest, b.sum);
  return {merged.value[0], merged.value[1], a.target_logit + b.target_logit};
}

/// Merges, in order, every shard's `statistics` for one of `rows` rows.
WEFT_HOST_DEVICE inline LogitSummary summarize(View statistics, int64_t row, int64_t rows) {
  LogitSummary summary{-INFINITY, 0, 0};
  for (; row < statistics.rows; row += rows) {
    const float* part = statistics.row<float>(row);
    summary = merge(summary, {part[0], part[1], part[2]});
  }
  return summary;
}

WEFT_HOST_DEVICE inline float cross_entropy_grad(LogitSummary summary, float logit, bool is_target, float grad_loss) {
  return grad_loss * (summary.probability(logit) - (is_target ? 1.0F : 0.0F));
}

/// Writes the results of Kernels::pack_targets for the target in `row`, which goes to `place`.
WEFT_HOST_DEVICE inline void place_target(const PackTargetsOperands<>& args, int32_t row, int32_t place) {
  const int32_t target = *args.targets.row<int32_t>(row);
  const auto none = static_cast<int32_t>(args.targets.rows);
  *args.packed.row<int32_t>(place) = target;
  *args.sources.row<int32_t>(place) = target < 0 ? none : row;
  *args.places.row<int32_t>(row) = target < 0 ? none : place;
}

}  // namespace weft::formulas
