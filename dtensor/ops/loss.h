#pragma once

#include "weft/dtensor/call_site.h"

namespace weft {

/// Any negative target is left out of the loss.
inline constexpr int32_t kIgnoredTarget = -100;

/// A mean, kept as two scalars so that shards and micro-batches of any size add up to the right one.
struct Loss {
  DTensor sum;
  /// A float, or an i32. A Trainer adds up an i32 exactly, and also the count of a cross entropy as it was returned.
  DTensor count;

  /// For use outside a Trainer, which divides by the count of a whole step.
  DTensor mean() const;
};

/// The cross entropy of the logits x weightᵀ against the i32 `targets`, one for each row of x in any shape.
/// Logits exist a chunk of rows at a time; with the weight sharded on its rows, each rank has only its own columns.
/// Rows whose target is ignored are skipped, and cost almost nothing.
Loss linear_cross_entropy(const OpArgument& x, const DTensor& weight, const DTensor& targets);

/// The same from logits that exist already, with the classes last. They stay sharded on those if they are.
Loss cross_entropy(const OpArgument& logits, const DTensor& targets);

/// The same two with an f32 loss for each target, in the targets' shape. It is 0 where a target is ignored, and is
/// otherwise minus the target's log probability.
DTensor linear_cross_entropy_per_token(const OpArgument& x, const DTensor& weight, const DTensor& targets);
DTensor cross_entropy_per_token(const OpArgument& logits, const DTensor& targets);

/// The squared error of each element, in f32. The two have one shape.
Loss mse_loss(const OpArgument& prediction, const DTensor& target);

}  // namespace weft
