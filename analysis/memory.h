#pragma once

#include <string>
#include <vector>

#include "weft/train/trainer.h"

namespace weft {

/// What one rank allocates, to the byte.
struct MemoryUse {
  size_t weights = 0;  ///< Master weights and their copies in the compute type.
  size_t gradients = 0;
  size_t optimizer = 0;
  size_t inputs = 0;  ///< The batch, tables and scalars.

  // The arena, at the moment when it is fullest.
  size_t gathered_weights = 0;
  size_t unreduced_gradients = 0;
  size_t activations = 0;  ///< With their gradients, other temporaries, and the gaps between them.

  size_t state() const { return weights + gradients + optimizer; }
  size_t arena() const { return gathered_weights + unreduced_gradients + activations; }
  size_t total() const { return state() + inputs + arena(); }
};

namespace detail {

/// Sorts out the peak of the trainer's device, after a step on `batch`.
MemoryUse classify_memory(Trainer& trainer, const Batch& batch);

}  // namespace detail

}  // namespace weft
