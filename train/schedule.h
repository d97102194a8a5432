#pragma once

#include <cstdint>

namespace weft {

/// The learning rate as a function of the step alone, so a resumed run needs no state for it.
struct LearningRateSchedule {
  /// What the rate does after the warm-up.
  enum class Kind {
    constant,
    cosine,
    linear,
    wsd,  ///< Warmup-stable-decay: it stays at the peak, and falls in a straight line over the last `cooldown` steps.
  };

  Kind kind = Kind::cosine;
  double peak = 6e-4;
  int64_t warmup = 20;  ///< The rate climbs in a straight line, and reaches `peak` at this step.
  int64_t steps = 0;    ///< It has fallen to `final_fraction` of the peak at this step, and stays there.
  double final_fraction = 0.1;
  int64_t cooldown = 0;

  /// The rate of update number `step`, counted from 1.
  double at(int64_t step) const;
};

}  // namespace weft
