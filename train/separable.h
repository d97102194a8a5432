#pragma once

#include <functional>

#include "weft/dtensor/ops/loss.h"
#include "weft/train/batch.h"

namespace weft::detail {

/// Whether the loss of `batch` is sure to be the same when it is added up over micro-batches of `samples`, and its
/// auxiliary losses and metrics too. That holds if their sums and counts are each a sum over the samples. It doesn't
/// for a contrastive loss, in which samples meet, nor for one that adds a mean or a penalty on the weights, which would
/// be counted once in each micro-batch.
///
/// The answer comes from the ops' signatures, by following the samples' dimension through two calls of `loss` that emit
/// nothing. When in doubt it is no.
bool is_sum_over_samples(const std::function<Loss(const Batch&)>& loss, const Batch& batch, int64_t samples);

}  // namespace weft::detail
