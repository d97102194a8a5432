#include "weft/cli/run/health.h"

#include <algorithm>
#include <cstdlib>

namespace weft::cli {

Health::Health(int64_t vocab_size, const std::string& saved) : guess_(std::log(static_cast<double>(vocab_size))) {
  if (saved.empty()) return;
  char* rest = nullptr;
  mean_ = std::strtod(saved.c_str(), &rest);
  best_ = std::strtod(rest, &rest);
  exploded_ = std::string_view(rest) == " exploded";
}

std::string Health::to_string() const { return fmt::format("{} {}{}", mean_, best_, exploded_ ? " exploded" : ""); }

// Unusual data alone can make a trained model do somewhat worse than guessing, but hardly twice as badly.
double Health::ceiling() const { return 2 * std::max(guess_, best_); }

// The margin covers the noise between batches.
double Health::tolerated() const { return 1.2 * best_ + 0.4; }

void Health::observe(const StepResult& result) {
  if (result.count == 0) return;
  bad_gradients_ = has_bad_gradient(result) ? bad_gradients_ + 1 : 0;
  if (!std::isfinite(result.loss)) return;
  constexpr double kNewShare = 0.1;
  const double loss = std::min(result.loss, ceiling());
  mean_ = std::isfinite(mean_) ? std::lerp(mean_, loss, kNewShare) : loss;
  exploded_ = result.loss > ceiling() || (exploded_ && mean_ > tolerated());
  best_ = std::min(best_, mean_);
}

Standing Health::judge(double loss) const {
  const bool has_forgotten_everything = best_ < 0.75 * guess_ && loss > 0.98 * guess_;
  if (!std::isfinite(loss) || loss > ceiling() || has_forgotten_everything) return Standing::blown_up;
  return loss > tolerated() ? Standing::doubtful : Standing::good;
}

}  // namespace weft::cli
