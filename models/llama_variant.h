#pragma once

#include <nlohmann/json_fwd.hpp>

#include "weft/models/llama_config.h"
#include "weft/models/model_config.h"
#include "weft/train/io/json.h"

namespace weft::detail {

/// What differs between the types of model whose config.json describes a LlamaConfig.
struct LlamaVariant {
  enum class Setting { never, always, by_key };

  std::string_view type;
  int64_t default_intermediate_size = 0;  ///< 0: the key is needed.
  int64_t default_kv_heads = 0;           ///< 0: as many as there are query heads.
  int64_t default_head_dim = 0;           ///< 0: the hidden size over the heads.
  int64_t default_positions = 0;
  int64_t default_window = 4096;
  float default_epsilon = 1e-6F;
  double default_theta = 10000;
  Setting qkv_bias = Setting::never;  ///< The key is `attention_bias`, which gives the output projection one too.
  Setting windows = Setting::never;   ///< The key is `use_sliding_window`, and `max_window_layers` then counts.
  bool one_window = false;            ///< All layers have the same, whatever `max_window_layers` and `layer_types` say.
  bool has_mlp_bias_key = false;
  bool qk_norm = false;
};

LlamaConfig parse_llama_variant(const JsonField& root, const LlamaVariant& variant);
void write_llama_variant(const LlamaConfig& config, const LlamaVariant& variant, nlohmann::json& root);
/// `config` is what `root` was parsed as.
ModelTraits llama_traits(const JsonField& root, const LlamaConfig& config, const LlamaVariant& variant);

}  // namespace weft::detail
