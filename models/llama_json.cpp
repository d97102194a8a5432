#include "weft/models/llama_json.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "weft/models/config_json.h"

namespace weft::detail {
namespace {

void parse_heads(const JsonField& root, LlamaConfig& config) {
  config.heads = size_or(root["num_attention_heads"], config.heads, kMaxHeads);
  const JsonField kv_heads = root["num_key_value_heads"], head_dim = root["head_dim"];
  if (kv_heads.present() || config.kv_heads == 0) config.kv_heads = size_or(kv_heads, config.heads, kMaxHeads);
  if (config.heads % config.kv_heads != 0) {
    kv_heads.refuse(fmt::format("{} KV heads don't divide the {} attention heads", config.kv_heads, config.heads));
  }
  if (config.head_dim == 0) config.head_dim = config.hidden_size / config.heads;
  if (head_dim) config.head_dim = head_dim.integer(2, kMaxHeads);
  if (config.head_dim == 0 || config.head_dim % 2 != 0) {
    head_dim.refuse(fmt::format("RoPE needs heads of an even size, not {}", config.head_dim));
  }
}

}  // namespace

void parse_llama_shape(const JsonField& root, LlamaConfig& config) {
  if (const JsonField field = root["attention_dropout"]; field && field.number(0, 1) != 0) {
    field.refuse("weft has no dropout on attention's weights; set it to 0");
  }
  refuse_partial_rotation(root["partial_rotary_factor"]);

  config.vocab_size = size_or(root["vocab_size"], config.vocab_size, kMaxVocabulary);
  config.hidden_size = size_or(root["hidden_size"], config.hidden_size, kMaxWidth);
  config.intermediate_size = size_or(root["intermediate_size"], config.intermediate_size, kMaxWidth);
  config.layers = size_or(root["num_hidden_layers"], config.layers, kMaxLayers);
  parse_heads(root, config);

  config.tie_embeddings = flag_or(root["tie_word_embeddings"], config.tie_embeddings);
  config.norm_epsilon = number_or(root["rms_norm_eps"], config.norm_epsilon, 1);
  config.init_deviation = number_or(root["initializer_range"], config.init_deviation, 10);
  if (const JsonField field = root["pad_token_id"]; field.present()) {
    // PyTorch counts a negative index from the end.
    const int64_t size = config.vocab_size;
    config.padding_token = field ? (field.integer(-size, size - 1) + size) % size : -1;
  }
}

void write_llama_shape(const LlamaConfig& config, nlohmann::json& root) {
  root["vocab_size"] = config.vocab_size;
  root["hidden_size"] = config.hidden_size;
  root["intermediate_size"] = config.intermediate_size;
  root["num_hidden_layers"] = config.layers;
  root["num_attention_heads"] = config.heads;
  root["num_key_value_heads"] = config.kv_heads;
  root["head_dim"] = config.head_dim;
  root["rms_norm_eps"] = as_written(config.norm_epsilon);
  root["initializer_range"] = as_written(config.init_deviation);
  root["tie_word_embeddings"] = config.tie_embeddings;
  // To PyTorch's embedding -1 is the last row, but to `generate` it is no token, so it must stay as it came.
  nlohmann::json& padding = root["pad_token_id"];
  if (config.padding_token < 0) {
    padding = nullptr;
  } else if (padding != config.padding_token - config.vocab_size) {
    padding = config.padding_token;
  }
}

std::vector<int64_t> parse_layer_types(const JsonField& types, int64_t layers, int64_t window) {
  std::vector<int64_t> windows;
  for (const JsonField& type : types.elements()) {
    const bool slides = type.string() == "sliding_attention";
    if (!slides && type.string() != "full_attention") type.refuse("weft has only full and sliding attention");
    windows.push_back(slides ? window : 0);
  }
  if (std::ssize(windows) != layers) types.refuse(fmt::format("there are {} layers", layers));
  return windows;
}

nlohmann::json layer_types_json(const LlamaConfig& config) {
  nlohmann::json types = nlohmann::json::array();
  for (int64_t layer = 0; layer < config.layers; ++layer)
    types.push_back(config.window(layer) > 0 ? "sliding_attention" : "full_attention");
  return types;
}

}  // namespace weft::detail
