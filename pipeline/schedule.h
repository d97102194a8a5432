#pragma once

#include <vector>

#include "weft/nn/micro_batch_schedule.h"
#include "weft/pipeline/parameter_uses.h"
#include "weft/pipeline/split.h"

namespace weft::detail {

/// This rank's part of a pipeline: the order of its passes, and its messages to the other stages.
class Stage final : public MicroBatchSchedule {
 public:
  Stage(DeviceMesh mesh, PipelineSchedule schedule) : mesh_(std::move(mesh)), schedule_(schedule) {}

  /// Enough that the bubble is a fifth of the step or less.
  int64_t preferred_count() const override { return 4 * int64_t{mesh_.size()}; }
  AxisSet stage_axes() const override { return axes_of(mesh_); }
  void place_parameters(const std::function<Objective()>& forward) const override;
  void emit(const MicroBatchSteps& steps) override;

 private:
  /// The ends of a micro-batch's tape on this stage.
  struct InFlight {
    Objective objective;
    std::vector<DTensor> inputs;   ///< Those whose gradients go back to the stage before.
    std::vector<DTensor> outputs;  ///< Those whose gradients come from the next.
  };

  bool is_last() const { return mesh_.rank() + 1 == mesh_.size(); }
  /// How many forward passes the backward ones lag behind.
  size_t lead_of(const MicroBatchSteps& steps) const;
  InFlight forward(const MicroBatchSteps& steps, size_t index) const;
  void backward(const MicroBatchSteps& steps, size_t index, const InFlight& micro_batch) const;
  /// `loans` are the uses of parameters by stages that don't own them.
  void lend_weights(const std::vector<ParameterUse>& loans) const;
  void collect_gradients(const std::vector<ParameterUse>& loans) const;

  /// One message, unless there are no tensors. A send finishes behind the next pass, unless `overlap` is none.
  void send(const std::vector<DTensor>& tensors, int stage, Overlap overlap = Overlap::defer) const;
  void receive(const std::vector<DTensor>& tensors, int stage, Overlap overlap = Overlap::none) const;

  DeviceMesh mesh_;
  PipelineSchedule schedule_;
};

}  // namespace weft::detail
