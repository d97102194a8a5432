#pragma once

#include <optional>
#include <vector>

#include "weft/nn/micro_batch_schedule.h"
#include "weft/train/assignments.h"
#include "weft/train/tally.h"
#include "weft/train/trainer.h"

namespace weft::detail {

/// Calls the loss function on `batch`, and checks what it returns. Its errors get the line of the model, and what it
/// assigns to parameters goes to `assign`, or nowhere.
Loss call_loss(const LossFunction& loss, const Batch& batch,
               const std::function<void(const Parameter&, const DTensor&)>& assign = {});

/// Records the programs of one step, for batches of one form.
struct StepRecorder {
  using Segments = std::vector<Trainer::Segment>;

  Segments record() const;

  const Module& model;
  const LossFunction& loss;
  const TrainerOptions& options;
  Optimizer* optimizer;  ///< Null to evaluate.
  const Generator& generator;
  bool dropout;
  const Batch& batch;
  std::vector<int64_t> sizes;  ///< Of the micro-batches.
  Tally& tally;
  Assignments& assignments;

 private:
  /// What a run through the micro-batches is for.
  enum class Purpose {
    step,
    /// The gradient of an auxiliary loss depends on its count over the whole step, and on the loss's. So a step that
    /// has one first goes through its micro-batches for the counts, and drops all the work that they don't need.
    counts,
    /// Most counts depend on the batch alone. Every stage of a pipeline then finds them itself, with no weights.
    counts_from_batch,
  };

  std::optional<Segments> record_passes(Purpose purpose) const;
  Objective forward(Purpose purpose, const std::vector<Batch>& inputs, size_t index) const;
  void backward(const Objective& objective, std::vector<BackwardRoot> roots) const;
  void emit_passes(Purpose purpose, const std::vector<Batch>& inputs, bool opens_step, bool closes_step) const;
  /// Returns whether the counts need no stand-in of a weight.
  bool keep_only_counts(Program& program) const;
  Program record_program(const std::function<void()>& body) const;
  Trainer::Segment segment(std::string name, Program program, std::vector<Batch> inputs = {}) const;
};

}  // namespace weft::detail
