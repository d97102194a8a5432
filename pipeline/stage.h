#pragma once

#include <deque>
#include <vector>

#include "weft/nn/pass_schedule.h"
#include "weft/pipeline/stages.h"

namespace weft {

/// A parameter that one stage owns and a later one uses too.
struct Loan {
  Parameter parameter;
  int owner = 0;
  int borrower = 0;
  bool operator==(const Loan&) const = default;
};

/// This rank's part of a pipeline. Each forward pass runs the whole model's code with the recorder muted outside the
/// stage, which is how a stage learns the shape and layout of what it will receive.
class Stage final : public PassSchedule {
 public:
  Stage(DeviceMesh mesh, PipelineSchedule schedule, std::vector<Loan> loans)
      : mesh_(std::move(mesh)), schedule_(schedule), loans_(std::move(loans)) {}

  /// Enough that the bubble is a fifth of the step or less.
  int64_t preferred_count() const override { return 4 * int64_t{mesh_.size()}; }
  void emit(const Passes& passes) override;

  /// At the cut where stage `next` begins: what that stage's first module is to take in place of `x`.
  DTensor cross_into(int next, const DTensor& x);

 private:
  /// The two ends of a micro-batch's tape on this stage.
  struct InFlight {
    DTensor input;   ///< Null on the first stage.
    DTensor output;  ///< Null on the last, which has the loss.
    Loss loss;
  };

  bool is_last() const { return mesh_.rank() + 1 == mesh_.size(); }
  /// How many forward passes the backward ones lag behind.
  size_t lead_of(const Passes& passes) const;
  void forward(const Passes& passes, size_t index);
  void backward(const Passes& passes, size_t index);
  void tally(const Passes& passes, const Loss& loss) const;
  void lend_weights() const;
  void collect_gradients() const;

  /// A send finishes behind the next pass, unless `overlap` is none.
  void send(const Tensor& tensor, int stage, Overlap overlap = Overlap::defer) const;
  void receive(const Tensor& tensor, int stage) const;
  Tensor receive_like(const Tensor& example, int stage, Overlap overlap = Overlap::none) const;

  DeviceMesh mesh_;
  PipelineSchedule schedule_;
  std::vector<Loan> loans_;
  std::deque<InFlight> in_flight_;
  int reached_ = -1;  ///< The stage that the model's code is in; negative outside a forward pass.
};

}  // namespace weft
