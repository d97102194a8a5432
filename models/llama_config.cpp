#include "weft/models/llama_config.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "weft/dtensor/ops/attention.h"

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

std::vector<double> LlamaConfig::rope_frequencies() const {
  std::vector<double> frequencies = Rope(head_dim, rope_theta).frequencies();
  for (double& frequency : frequencies) frequency = scale_frequency(frequency, rope_scaling);
  return frequencies;
}

double LlamaConfig::flops_per_token(int64_t seq) const {
  const int64_t layer = hidden_size * (2 * (heads + kv_heads) * head_dim + 3 * intermediate_size);
  return 6.0 * static_cast<double>(layers * (layer + seq * heads * head_dim) + hidden_size * vocab_size);
}

int64_t LlamaConfig::parameter_count() const {
  const int64_t queries = heads * head_dim, qkv = queries + 2 * kv_heads * head_dim;
  const int64_t attention = (qkv + queries) * hidden_size + (qkv_bias ? qkv : 0) + (output_bias ? hidden_size : 0) +
                            (qk_norm ? 2 * head_dim : 0);
  const int64_t mlp = 3 * intermediate_size * hidden_size + (mlp_bias ? 2 * intermediate_size + hidden_size : 0);
  return layers * (attention + mlp + 2 * hidden_size) + (tie_embeddings ? 1 : 2) * vocab_size * hidden_size +
         hidden_size;
}

}  // namespace weft
