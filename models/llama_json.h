#pragma once

#include <nlohmann/json_fwd.hpp>

#include "weft/models/llama_config.h"
#include "weft/models/rope_json.h"
#include "weft/train/io/json.h"

// The keys of config.json that the Llama family shares with the families that descend from it.

namespace weft::detail {

/// Reads the sizes, the heads, the norms' epsilon, tying, the padding token and the deviation of fresh weights. An
/// absent key leaves what `config` has. Where that is 0 for a size, the key is needed or follows from the others.
void parse_llama_shape(const JsonField& root, LlamaConfig& config);
void write_llama_shape(const LlamaConfig& config, nlohmann::json& root);

/// The window of each layer, from `layer_types`.
std::vector<int64_t> parse_layer_types(const JsonField& types, int64_t layers, int64_t window);
nlohmann::json layer_types_json(const LlamaConfig& config);

/// A config.json of the Llama family, as ModelConfig::parse reads it.
LlamaConfig parse_llama_config(const JsonField& root);
/// Throws if no model in transformers is the one that `config` describes.
std::string llama_config_json(const LlamaConfig& config);

}  // namespace weft::detail
