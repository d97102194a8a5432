#pragma once

#include <deque>
#include <set>
#include <vector>

#include "weft/nn/micro_batch_schedule.h"
#include "weft/pipeline/split.h"

namespace weft::detail {

/// A parameter that one stage owns and a later one uses too.
struct SharedWeight {
  Parameter parameter;
  int owner = 0;
  int borrower = 0;
  bool operator==(const SharedWeight&) const = default;
};

/// This rank's part of a pipeline. Each forward pass runs the whole model's code with the recorder muted outside the
/// stage, which is how a stage learns the shape and layout of what it will receive.
class Stage final : public MicroBatchSchedule {
 public:
  Stage(DeviceMesh mesh, PipelineSchedule schedule, std::vector<SharedWeight> shared_weights)
      : mesh_(std::move(mesh)), schedule_(schedule), shared_weights_(std::move(shared_weights)) {}

  /// Enough that the bubble is a fifth of the step or less.
  int64_t preferred_count() const override { return 4 * int64_t{mesh_.size()}; }
  void emit(const MicroBatchSteps& steps) override;

  /// At the cut where stage `next` begins: what that stage's first module is to take in place of `x`.
  DTensor cross_into(int next, const DTensor& x);

 private:
  /// The two ends of a micro-batch's tape on this stage.
  struct InFlight {
    DTensor input;   ///< Null on the first stage.
    DTensor output;  ///< Null on the last, which has the loss.
    Loss loss;
    /// The earliest stage that the loss's gradient comes back to. A `detach` or an i32 at a cut can stop it early.
    int first_stage_reached = 0;
    /// The shared weights, by index, that their borrowers' results depend on.
    std::vector<size_t> borrowed;
  };

  bool is_last() const { return mesh_.rank() + 1 == mesh_.size(); }
  /// How many forward passes the backward ones lag behind.
  size_t lead_of(const MicroBatchSteps& steps) const;
  void forward(const MicroBatchSteps& steps, size_t index);
  /// Notes whether the stage that the code is leaving passes a gradient back from its `result` to its input, and to the
  /// weights that it borrows.
  void leave_stage(const DTensor& result);
  void backward(const MicroBatchSteps& steps, size_t index);
  void tally(const MicroBatchSteps& steps, const Loss& loss) const;
  void lend_weights() const;
  void collect_gradients() const;

  /// A send finishes behind the next pass, unless `overlap` is none.
  void send(const DTensor& tensor, int stage, Overlap overlap = Overlap::defer) const;
  void receive(const DTensor& tensor, int stage) const;
  /// Receives a new tensor in `layout`, which splits its dimensions as that of `example` does.
  DTensor receive_like(const DTensor& example, const Layout& layout, int stage, Overlap overlap = Overlap::none) const;

  DeviceMesh mesh_;
  PipelineSchedule schedule_;
  std::vector<SharedWeight> shared_weights_;
  /// The indices of those whose borrowers give them a gradient in this step. No others are collected, so that a weight
  /// which the loss doesn't depend on has no gradient, and doesn't decay, as on one device.
  std::set<size_t> with_gradient_;
  std::deque<InFlight> in_flight_;
  Edge stage_input_;  ///< Of the stage that the model's code is in.
  int reached_ = -1;  ///< The stage that the model's code is in; negative outside a forward pass.
};

}  // namespace weft::detail
