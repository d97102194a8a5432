#pragma once

#include <cmath>
#include <string>

#include "weft/train/checkpoint/checkpoint.h"
#include "weft/train/trainer.h"

namespace weft::cli {

/// Whether the optimizer passed over a step for its gradient. One that had no targets to learn from is not at fault.
inline bool has_bad_gradient(const StepResult& result) { return !result.updated && result.count > 0; }

/// Follows a run's loss, to tell when its weights have blown up. Every rank sees the same losses, and so reaches the
/// same verdicts.
class Health {
 public:
  /// `saved` is what `to_string` gave, or is empty for a run with no history.
  explicit Health(int64_t vocab_size, const std::string& saved = "");
  std::string to_string() const;

  void observe(const StepResult& result);

  /// What to make of weights that give this loss on training data.
  Standing judge(double loss) const;
  /// Whether the loss has gone far above that of guessing, and not come back near its best.
  bool has_exploded() const { return exploded_; }
  /// The lowest that the running mean of the loss has been.
  double best() const { return best_; }
  /// Since the last update, how many steps have had a gradient that is not finite.
  int64_t bad_gradients() const { return bad_gradients_; }

 private:
  double ceiling() const;
  double tolerated() const;

  double guess_;  ///< The loss of a uniform guess.
  double mean_ = INFINITY;
  double best_ = INFINITY;
  bool exploded_ = false;
  int64_t bad_gradients_ = 0;
};

}  // namespace weft::cli
