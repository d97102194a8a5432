#include "weft/models/rope_scaling.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "weft/runtime/error.h"

namespace weft {
namespace {

/// How often a pair with a frequency of 1 turns in a sequence of pretraining.
double turns_of_fastest_pair(const RopeScaling& scaling) {
  return static_cast<double>(scaling.original_positions) / (2 * std::numbers::pi);
}

/// The share of a frequency that is left unscaled. Llama 3's is linear in the frequency.
double kept_by_llama3(const RopeScaling& scaling, double frequency) {
  const double low = scaling.low_frequency_factor, high = scaling.high_frequency_factor;
  return std::clamp((turns_of_fastest_pair(scaling) * frequency - low) / (high - low), 0.0, 1.0);
}

/// YaRN's is linear in the pair's index. The bounds are clipped and kept apart as in transformers.
double kept_by_yarn(const RopeScaling& scaling, double head_dim, double theta, double pair) {
  const auto pair_that_turns = [&](double times) {
    return head_dim * std::log(turns_of_fastest_pair(scaling) / times) / (2 * std::log(theta));
  };
  const double fast = pair_that_turns(scaling.beta_fast), slow = pair_that_turns(scaling.beta_slow);
  const double first = std::max(scaling.truncate ? std::floor(fast) : fast, 0.0);
  const double last = std::min(scaling.truncate ? std::ceil(slow) : slow, head_dim - 1);
  return 1 - std::clamp((pair - first) / (last == first ? 0.001 : last - first), 0.0, 1.0);
}

}  // namespace

double yarn_magnitude(double factor, double mscale) { return factor <= 1 ? 1 : 1 + 0.1 * mscale * std::log(factor); }

Rope RopeScaling::rope(int64_t head_dim, double theta) const {
  check(kind != Kind::yarn || theta > 1, "YaRN needs a RoPE whose theta is above 1, not {}.", theta);
  std::vector<double> frequencies = Rope(head_dim, theta).frequencies();
  for (size_t pair = 0; pair < frequencies.size() && kind != Kind::none; ++pair) {
    double& frequency = frequencies[pair];
    double kept = 0;
    if (kind == Kind::llama3) kept = kept_by_llama3(*this, frequency);
    if (kind == Kind::yarn) kept = kept_by_yarn(*this, static_cast<double>(head_dim), theta, static_cast<double>(pair));
    frequency = kept * frequency + (1 - kept) * frequency / factor;
  }
  const double magnitude = kind != Kind::yarn ? 1 : attention_factor > 0 ? attention_factor : yarn_magnitude(factor);
  return Rope(std::move(frequencies), magnitude);
}

}  // namespace weft
