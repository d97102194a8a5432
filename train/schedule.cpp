#include "weft/train/schedule.h"

#include <cmath>
#include <numbers>

namespace weft {

double LearningRateSchedule::at(int64_t step) const {
  if (step < warmup) return peak * static_cast<double>(step) / static_cast<double>(warmup);
  if (kind == Kind::constant || step == warmup) return peak;
  const double progress = step >= steps ? 1 : static_cast<double>(step - warmup) / static_cast<double>(steps - warmup);
  return peak * std::lerp(final_fraction, 1.0, (1 + std::cos(std::numbers::pi * progress)) / 2);
}

}  // namespace weft
