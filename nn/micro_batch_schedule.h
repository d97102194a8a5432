#pragma once

#include <functional>
#include <vector>

#include "weft/dtensor/ops/loss.h"
#include "weft/nn/parameter.h"

namespace weft::detail {

/// What the forward pass of a micro-batch leaves for its backward pass.
struct Objective {
  /// An auxiliary loss that needs a gradient.
  struct Term {
    DTensor sum;
    float weight = 1;
    size_t slot = 0;   ///< In the Trainer's totals.
    bool here = true;  ///< False if another stage has added it.
  };

  Loss loss;  ///< A pipeline keeps it only on its last stage.
  std::vector<Term> terms;
};

/// What a Trainer does for the micro-batches of one step, which are known by index.
struct MicroBatchSteps {
  size_t count = 0;
  bool with_backward = false;
  std::function<Objective(size_t)> forward;
  /// One backward pass from this rank's part of the objective and from further roots. They are called in order.
  std::function<void(size_t, const Objective&, std::vector<BackwardRoot>)> backward;
  /// Adds a loss to the step's totals. It comes after that loss's backward.
  std::function<void(const Loss&)> tally;
};

/// Interleaves the forward and backward passes of a step, which are then recorded as one program.
class MicroBatchSchedule {
 public:
  virtual ~MicroBatchSchedule() = default;

  /// How many micro-batches to aim for when the user has not chosen their size.
  virtual int64_t preferred_count() const = 0;
  /// The axes along which only one rank computes any given term of the loss.
  virtual AxisSet stage_axes() const = 0;
  /// Before the parameters have memory: gives each to the first stage that uses it in `forward`.
  virtual void place_parameters(const std::function<Objective()>& forward) const = 0;
  virtual void emit(const MicroBatchSteps& steps) = 0;
};

}  // namespace weft::detail
