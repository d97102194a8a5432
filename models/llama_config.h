#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "weft/models/rope_scaling.h"

namespace weft {

/// The shape of a Llama, Mistral, Qwen2 or Qwen3 model.
struct LlamaConfig {
  std::string family = "llama";  ///< Hugging Face's `model_type`.
  int64_t vocab_size = 0;
  int64_t hidden_size = 0;
  int64_t intermediate_size = 0;
  int64_t layers = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  float norm_epsilon = 1e-6F;
  bool tie_embeddings = false;
  bool qkv_bias = false;
  bool output_bias = false;  ///< On attention's output projection.
  bool mlp_bias = false;
  bool qk_norm = false;          ///< An RMSNorm over each head of Q and K, before RoPE.
  float init_deviation = 0.02F;  ///< Of fresh weights.
  int64_t padding_token = -1;    ///< Looking it up gives its row of the embedding no gradient. Negative for none.
  double rope_theta = 10000;
  RopeScaling rope_scaling;
  std::vector<int64_t> windows;  ///< One for each layer, or empty where no layer has one.

  /// How many positions a token attends to in `layer`, itself included; 0 for all that precede it.
  int64_t window(int64_t layer) const;
  Rope rope() const { return rope_scaling.rope(head_dim, rope_theta); }
  int64_t query_features() const { return layers * heads * head_dim; }
  /// As for a LanguageModel.
  int64_t parameter_count() const;
  double flops_per_token(int64_t seq) const;

  bool operator==(const LlamaConfig&) const = default;
};

}  // namespace weft
