#include "weft/models/llama_config.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "weft/models/llama.h"
#include "weft/runtime/error.h"

namespace weft {
namespace {

double scale_frequency(double frequency, const RopeScaling& scaling) {
  if (scaling.kind == RopeScaling::Kind::none) return frequency;
  if (scaling.kind == RopeScaling::Kind::linear) return frequency / scaling.factor;
  const double turns = static_cast<double>(scaling.original_positions) * frequency / (2 * std::numbers::pi);
  const double kept = std::clamp(
      (turns - scaling.low_frequency_factor) / (scaling.high_frequency_factor - scaling.low_frequency_factor), 0.0,
      1.0);
  return kept * frequency + (1 - kept) * frequency / scaling.factor;
}

}  // namespace

std::vector<double> RopeScaling::frequencies(int64_t head_dim, double theta) const {
  std::vector<double> scaled = Rope(head_dim, theta).frequencies();
  for (double& frequency : scaled) frequency = scale_frequency(frequency, *this);
  return scaled;
}

int64_t LlamaConfig::window(int64_t layer) const {
  if (windows.empty()) return 0;
  check(std::ssize(windows) == layers, "LlamaConfig: {} windows don't suit {} layers.", windows.size(), layers);
  return windows[layer];
}

double LlamaConfig::flops_per_token(int64_t seq) const { return Llama(*this).flops_per_token(seq); }

int64_t LlamaConfig::parameter_count() const { return Llama(*this).parameter_count(); }

}  // namespace weft
