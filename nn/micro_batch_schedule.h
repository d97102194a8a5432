#pragma once

#include <functional>

#include "weft/dtensor/ops/loss.h"

namespace weft::detail {

/// What a Trainer does for the micro-batches of one step, which are known by index.
struct MicroBatchSteps {
  size_t count = 0;
  bool training = false;
  std::function<Loss(size_t)> forward;
  /// Called before each micro-batch's backward, in order.
  std::function<void(size_t)> begin_backward;
  /// Adds a loss to the step's totals. It comes after that loss's backward.
  std::function<void(const Loss&)> tally;
};

/// Interleaves the forward and backward passes of a step, which are then recorded as one program.
class MicroBatchSchedule {
 public:
  virtual ~MicroBatchSchedule() = default;

  /// How many micro-batches to aim for when the user has not chosen their size.
  virtual int64_t preferred_count() const = 0;
  virtual void emit(const MicroBatchSteps& steps) = 0;
};

}  // namespace weft::detail
