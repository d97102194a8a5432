#include "weft/train/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace weft {

double LearningRateSchedule::at(int64_t step) const {
  if (step < warmup) return peak * static_cast<double>(step) / static_cast<double>(warmup);
  const int64_t last_at_peak = kind == Kind::wsd ? std::max(warmup, steps - cooldown) : warmup;
  if (kind == Kind::constant || step <= last_at_peak) return peak;
  const double progress =
      step >= steps ? 1 : static_cast<double>(step - last_at_peak) / static_cast<double>(steps - last_at_peak);
  const double height = kind == Kind::cosine ? (1 + std::cos(std::numbers::pi * progress)) / 2 : 1 - progress;
  return peak * std::lerp(final_fraction, 1.0, height);
}

}  // namespace weft
