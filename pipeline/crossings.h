#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "weft/nn/micro_batch_schedule.h"

namespace weft::detail {

/// Follows one forward pass through the stages, and finds the tensors that cross each cut.
///
/// Every rank runs the whole model's code, with the recorder muted outside its own stage. When a stage uses a tensor
/// that an earlier one made, the tensor's handle is rebound to new memory and to a new leaf of the tape. All ranks see
/// the same uses, so each knows what to send and what to receive without being told.
class Crossings final : public UseObserver {
 public:
  /// Only stage `own` emits instructions, if there is one.
  Crossings(DeviceMesh stages, std::optional<int> own) : stages_(std::move(stages)), own_(own) {}

  /// Calls `forward`, once. It begins in the first stage, and its loss ends up in the last.
  Objective follow(const std::function<Objective()>& forward);
  /// The one that is in `follow` on this rank, or null.
  static Crossings* current(const Recorder& recorder) { return dynamic_cast<Crossings*>(recorder.use_observer()); }

  const DeviceMesh& stages() const { return stages_; }
  /// The stage that the model's code is in. It goes back to an earlier one where a model is called a second time.
  int stage() const { return visits_.back().stage; }
  void enter(int stage);

  // The rest is for after `follow`. Cut k is where stage k begins.

  /// The tensors that cross `cut`, as this rank's stage has them, in the order they were made.
  std::vector<DTensor> values_at(int cut) const { return at(cut, false); }
  /// Those of them whose gradients come back across it. A `detach`, an i32 or a frozen model sends none.
  std::vector<DTensor> differentiated_at(int cut) const { return at(cut, true); }
  /// Whether the objective's gradient reaches `edge`.
  bool reaches(const Edge& edge) const { return reached_.contains({edge.node.get(), edge.output}); }

 private:
  using Contents = std::pair<Tensor, Edge>;

  struct Visit {
    uint64_t first_serial = 0;
    int stage = 0;
  };

  /// A tensor that a later stage uses.
  struct Crossing {
    DTensor handle;
    int bound = 0;  ///< The stage whose contents the handle has now.
    std::map<int, Contents> by_stage;
  };

  void observe_use(const DTensor& tensor) override;
  Contents received_contents(const DTensor& tensor, int stage) const;
  void find_gradients(const Objective& objective);
  std::vector<DTensor> at(int cut, bool differentiated) const;

  DeviceMesh stages_;
  std::optional<int> own_;
  Recorder& recorder_ = stages_.device().recorder();
  std::vector<Visit> visits_;
  std::map<uint64_t, Crossing> crossings_;  ///< By DTensor::serial.
  std::set<std::pair<const Node*, size_t>> reached_;
};

}  // namespace weft::detail
