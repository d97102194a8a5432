#pragma once

#include <array>
#include <map>
#include <memory>
#include <vector>

#include "weft/nn/loss_terms.h"
#include "weft/train/trainer.h"

namespace weft::detail {

/// The sums and counts of one recorded step, on the device. Slot 0 is the loss. Each metric has a slot, and so has each
/// call of `add_loss` in a forward pass.
class Tally {
 public:
  static constexpr int64_t kMostTerms = 512;

  /// Along `stage_axes`, only one rank adds any given value.
  Tally(const DeviceMesh& mesh, AxisSet stage_axes);

  /// The slot of a term, after so many earlier `calls` with its name in the same pass.
  size_t slot_of(const LossTerm& term, size_t calls);
  /// Whether any auxiliary loss has been asked for its `scale`.
  bool needs_scales() const { return static_cast<bool>(scales_); }
  /// What the gradient of a slot's sum must be multiplied by, so that it becomes that of its mean when the update
  /// divides by the loss's count. `emit_scales` fills it.
  DTensor scale(size_t slot);

  void emit_zero() const;
  /// `value` may lack its sum. If `on_all_stages`, it is the same on each.
  void emit_add(size_t slot, const Loss& value, bool on_all_stages = false) const;
  /// Adds up over the ranks. No slot may be added after it.
  void emit_reduce();
  /// After that: the loss's count as an f32, and the scales.
  DTensor emit_count() const;
  void emit_scales() const;
  /// Whether `allocation` is where `emit_add` and `emit_zero` write.
  bool holds(const Allocation& allocation) const;

  /// Waits for the device. It allocates only while the caller keeps earlier results.
  StepResult read();

 private:
  struct Slot {
    std::string name;
    bool is_loss = false;
  };

  DeviceMesh mesh_;
  AxisSet stage_axes_;
  std::vector<Slot> slots_{1};
  std::map<std::pair<std::string, size_t>, size_t> indices_;
  Tensor partial_totals_;  ///< This rank's share of each slot's sum and count.
  Tensor totals_;
  Tensor partial_count_;  ///< The same for the loss's count, where that is an integer.
  Tensor count_;
  Tensor scales_;
  std::vector<float> on_host_;
  /// Used in turn, so that `result = trainer.step(batch)` finds one free.
  std::array<std::shared_ptr<Metrics::Values>, 2> results_;
};

}  // namespace weft::detail
