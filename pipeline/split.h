#pragma once

#include <string>
#include <vector>

#include "weft/nn/module.h"

namespace weft {

enum class PipelineSchedule {
  gpipe,                     ///< Every forward pass, then every backward pass.
  one_forward_one_backward,  ///< The same bubble, with activations for at most one micro-batch per stage.
};

struct PipelineOptions {
  /// A pattern for the modules at which a stage may begin, such as "layers.*". Each stage gets at least one, and about
  /// the same work, counting what comes before the first and after the last.
  std::string blocks;
  /// Instead: the path of the module that begins each stage after the first, in the order they run.
  std::vector<std::string> cuts;
  PipelineSchedule schedule = PipelineSchedule::one_forward_one_backward;
};

/// Cuts `model` into a stage for each rank of the 1-D `mesh`. Each rank then holds only its stage's parameters, and a
/// Trainer passes micro-batches through the stages; the model can't be called otherwise. Call it before materialize.
///
/// Every tensor that a later stage uses crosses the cuts on the way, and its gradient comes back. The model may be
/// called several times in one loss, and so may other models that are split over the same axis.
///
/// A parameter belongs to the first stage that uses it. That is known from TrainerOptions::example, and is otherwise
/// guessed from the order in which modules are registered. Any other stage that uses it borrows it: the owner sends the
/// weight out and collects its gradient, once a step.
void split_stages(Module& model, const DeviceMesh& mesh, const PipelineOptions& options);

}  // namespace weft
