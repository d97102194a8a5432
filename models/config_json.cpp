#include "weft/models/config_json.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "weft/runtime/error.h"
#include "weft/train/io/json.h"

namespace weft::detail {
namespace {

constexpr int64_t kMaxLayers = 4096, kMaxHeads = 4096, kMaxWidth = 1 << 20, kMaxVocabulary = 1 << 26;

/// What differs between the families, apart from their biases and norms.
struct Family {
  std::string_view type;
  const char* architecture;
  int64_t default_kv_heads;  ///< 0: as many as there are query heads.
  int64_t default_head_dim;  ///< 0: the hidden size over the heads.
  int64_t default_positions;
};

constexpr Family kFamilies[] = {{"llama", "LlamaForCausalLM", 0, 0, 2048},
                                {"mistral", "MistralForCausalLM", 8, 0, 131072},
                                {"qwen2", "Qwen2ForCausalLM", 32, 0, 32768},
                                {"qwen3", "Qwen3ForCausalLM", 32, 128, 32768}};

const Family* find_family(std::string_view type) {
  const Family* found = std::ranges::find(kFamilies, type, &Family::type);
  return found == std::end(kFamilies) ? nullptr : found;
}

bool is_set(const JsonField& flag) { return flag && flag.boolean(); }
bool has_members(const JsonField& object) { return object && !object.members().empty(); }

void refuse_partial_rotation(const JsonField& fraction) {
  if (fraction && fraction.number(0, 1) != 1) fraction.refuse("weft rotates the whole of each head");
}

void refuse_what_is_not_implemented(const JsonField& root) {
  if (const JsonField field = root["hidden_act"]; field && field.string() != "silu" && field.string() != "swish") {
    field.refuse("weft implements only \"silu\"");
  }
  if (const JsonField field = root["attention_dropout"]; field && field.number(0, 1) != 0) {
    field.refuse("weft has no dropout on attention's weights; set it to 0");
  }
  if (const JsonField field = root["quantization_config"]) field.refuse("weft trains only unquantised models");
  if (const JsonField field = root["is_causal"]; field && !field.boolean()) field.refuse("weft's attention is causal");
  refuse_partial_rotation(root["partial_rotary_factor"]);
}

void parse_heads(const JsonField& root, const Family& family, LlamaConfig& config) {
  config.heads = root["num_attention_heads"].integer(1, kMaxHeads);
  const JsonField kv_heads = root["num_key_value_heads"], head_dim = root["head_dim"];
  config.kv_heads = !kv_heads.present() && family.default_kv_heads > 0 ? family.default_kv_heads : config.heads;
  if (kv_heads) config.kv_heads = kv_heads.integer(1, kMaxHeads);
  if (config.heads % config.kv_heads != 0) {
    kv_heads.refuse(fmt::format("{} KV heads don't divide the {} attention heads", config.kv_heads, config.heads));
  }
  config.head_dim = family.default_head_dim > 0 ? family.default_head_dim : config.hidden_size / config.heads;
  if (head_dim) config.head_dim = head_dim.integer(2, kMaxHeads);
  if (config.head_dim == 0 || config.head_dim % 2 != 0) {
    head_dim.refuse(fmt::format("RoPE needs heads of an even size, not {}", config.head_dim));
  }
}

void parse_rope(const JsonField& root, LlamaConfig& config) {
  const auto positive = [](const JsonField& field) { return field.number(1e-6, 1e18); };
  if (root["rope_theta"]) config.rope_theta = positive(root["rope_theta"]);
  const JsonField rope = has_members(root["rope_scaling"]) ? root["rope_scaling"] : root["rope_parameters"];
  if (!has_members(rope)) return;
  if (rope["full_attention"] || rope["sliding_attention"]) rope.refuse("weft uses one RoPE for all layers");
  refuse_partial_rotation(rope["partial_rotary_factor"]);
  if (rope["rope_theta"]) config.rope_theta = positive(rope["rope_theta"]);

  const JsonField type = rope["rope_type"] ? rope["rope_type"] : rope["type"];
  if (!type || type.string() == "default") return;
  if (type.string() == "linear") {
    config.rope_scaling = {RopeScaling::Kind::linear, positive(rope["factor"])};
    return;
  }
  if (type.string() != "llama3") type.refuse(R"(weft implements only "default", "linear" and "llama3")");
  JsonField positions = root["original_max_position_embeddings"];
  if (!positions) positions = rope["original_max_position_embeddings"];
  if (!positions) positions = root["max_position_embeddings"];
  config.rope_scaling = {RopeScaling::Kind::llama3, positive(rope["factor"]), positive(rope["low_freq_factor"]),
                         positive(rope["high_freq_factor"]), positions.integer(1, INT32_MAX)};
  if (config.rope_scaling.high_frequency_factor <= config.rope_scaling.low_frequency_factor) {
    rope["high_freq_factor"].refuse("it must exceed low_freq_factor");
  }
}

std::vector<int64_t> parse_windows(const JsonField& root, const LlamaConfig& config) {
  const bool is_qwen = config.family.starts_with("qwen");
  if (config.family == "llama" || (is_qwen && !is_set(root["use_sliding_window"]))) return {};
  const JsonField size = root["sliding_window"], types = root["layer_types"], full = root["max_window_layers"];
  const int64_t window = size ? size.integer(1, INT32_MAX) : size.present() ? 0 : 4096;
  std::vector<int64_t> windows;
  if (types) {
    for (const JsonField& type : types.elements()) {
      const bool slides = type.string() == "sliding_attention";
      if (!slides && type.string() != "full_attention") type.refuse("weft has only full and sliding attention");
      windows.push_back(slides ? window : 0);
    }
    if (std::ssize(windows) != config.layers) types.refuse(fmt::format("there are {} layers", config.layers));
  } else {
    const int64_t full_layers = !is_qwen ? 0 : full ? full.integer(0, INT32_MAX) : 28;
    for (int64_t layer = 0; layer < config.layers; ++layer) windows.push_back(layer < full_layers ? 0 : window);
  }
  return std::ranges::max(windows) > 0 ? windows : std::vector<int64_t>{};
}

/// Old releases read only the top-level keys and new ones prefer `rope_parameters`, so both are written.
void write_rope(const LlamaConfig& config, nlohmann::json& root) {
  const RopeScaling& scaling = config.rope_scaling;
  nlohmann::json rope = {{"rope_type", "default"}};
  if (scaling.kind == RopeScaling::Kind::linear) {
    rope = {{"rope_type", "linear"}, {"factor", scaling.factor}};
  } else if (scaling.kind == RopeScaling::Kind::llama3) {
    rope = {{"rope_type", "llama3"},
            {"factor", scaling.factor},
            {"low_freq_factor", scaling.low_frequency_factor},
            {"high_freq_factor", scaling.high_frequency_factor},
            {"original_max_position_embeddings", scaling.original_positions}};
  }
  root["rope_scaling"] = scaling.kind == RopeScaling::Kind::none ? nlohmann::json() : rope;
  // Releases up to 4.42 accept exactly these two keys.
  if (scaling.kind == RopeScaling::Kind::linear)
    root["rope_scaling"] = {{"type", "linear"}, {"factor", scaling.factor}};
  root["rope_theta"] = rope["rope_theta"] = config.rope_theta;
  root["rope_parameters"] = rope;
}

void write_windows(const LlamaConfig& config, nlohmann::json& root) {
  if (config.family == "llama") return;
  const int64_t window = config.windows.empty() ? 0 : std::ranges::max(config.windows);
  root["sliding_window"] = window > 0 ? nlohmann::json(window) : nlohmann::json();
  root.erase("layer_types");
  const auto full_layers = std::ranges::count(config.windows, 0);
  if (config.family != "mistral") root["use_sliding_window"] = window > 0;
  if (window == 0 || (config.family == "mistral" && full_layers == 0)) return;
  root["max_window_layers"] = full_layers;
  for (const int64_t size : config.windows)
    root["layer_types"].push_back(size > 0 ? "sliding_attention" : "full_attention");
}

nlohmann::json parse_for_editing(std::string_view text) {
  JsonField::parse(text, "config.json").members();  // Throws unless it is an object.
  return nlohmann::json::parse(text);
}

/// 1e-5F as 1e-5, rather than 9.999999747e-6.
double as_written(float value) { return std::stod(fmt::format("{}", value)); }

}  // namespace

LlamaConfig parse_llama_config(std::string_view text, const std::string& source) {
  const JsonField root = JsonField::parse(text, source);
  const Family* family = root["model_type"] ? find_family(root["model_type"].string()) : nullptr;
  if (family == nullptr) root["model_type"].refuse(R"(weft trains "llama", "mistral", "qwen2" and "qwen3")");
  refuse_what_is_not_implemented(root);

  LlamaConfig config{.family = std::string(family->type),
                     .vocab_size = root["vocab_size"].integer(1, kMaxVocabulary),
                     .hidden_size = root["hidden_size"].integer(1, kMaxWidth),
                     .intermediate_size = root["intermediate_size"].integer(1, kMaxWidth),
                     .layers = root["num_hidden_layers"].integer(1, kMaxLayers)};
  parse_heads(root, *family, config);
  parse_rope(root, config);
  config.windows = parse_windows(root, config);

  config.tie_embeddings = is_set(root["tie_word_embeddings"]);
  config.output_bias = (config.family == "llama" || config.family == "qwen3") && is_set(root["attention_bias"]);
  config.qkv_bias = config.output_bias || config.family == "qwen2";
  config.mlp_bias = config.family == "llama" && is_set(root["mlp_bias"]);
  config.qk_norm = config.family == "qwen3";
  if (const JsonField field = root["rms_norm_eps"]) config.norm_epsilon = static_cast<float>(field.number(0, 1));
  if (const JsonField field = root["initializer_range"])
    config.init_deviation = static_cast<float>(field.number(0, 10));
  if (const JsonField field = root["pad_token_id"]) {
    // PyTorch counts a negative index from the end.
    config.padding_token =
        (field.integer(-config.vocab_size, config.vocab_size - 1) + config.vocab_size) % config.vocab_size;
  }
  return config;
}

std::string llama_config_json(const LlamaConfig& config, DType dtype, std::string_view original) {
  const Family* family = find_family(config.family);
  check(family != nullptr, "the family \"{}\" is none of llama, mistral, qwen2 and qwen3.", config.family);
  nlohmann::json root = parse_for_editing(original);
  root["model_type"] = config.family;
  root["architectures"] = nlohmann::json::array({family->architecture});
  root["dtype"] = root["torch_dtype"] = dtype == DType::bf16 ? "bfloat16" : "float32";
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
  root.erase("transformers_weights");  // It names the source's file of weights.
  if (config.family == "llama" || config.family == "qwen3") root["attention_bias"] = config.output_bias;
  if (config.family == "llama") root["mlp_bias"] = config.mlp_bias;
  write_rope(config, root);
  write_windows(config, root);

  std::string text = root.dump(2) + "\n";
  check(parse_llama_config(text, "the exported config.json") == config,
        "a {} model in transformers can't have this model's biases, norms or windows; choose another family.",
        config.family);
  return text;
}

std::optional<std::string> why_transformers_refuses(const LlamaConfig& config) {
  if (config.family != "llama" || config.hidden_size % config.heads == 0) return std::nullopt;
  return fmt::format(
      R"(transformers 5 doesn't load a "llama" whose hidden size ({}) is no multiple of its heads ({}). Without )"
      R"(biases, "model_type": "mistral" with "sliding_window": null is the same model, and loads)",
      config.hidden_size, config.heads);
}

int64_t max_positions(std::string_view text) {
  const JsonField root = JsonField::parse(text, "config.json");
  if (const JsonField field = root["max_position_embeddings"]) return field.integer(0, INT64_MAX);
  const Family* family = find_family(root["model_type"].string());
  return family != nullptr ? family->default_positions : 0;
}

bool config_flag(std::string_view text, const char* key) { return is_set(JsonField::parse(text, "config.json")[key]); }

std::string with_config_flag(std::string_view text, const char* key, bool value) {
  nlohmann::json root = parse_for_editing(text);
  root.erase(key);
  if (value) root[key] = true;
  return root.dump(2) + "\n";
}

std::string with_only_keys(std::string_view text, std::initializer_list<const char*> keys) {
  const nlohmann::json root = parse_for_editing(text);
  nlohmann::json kept = nlohmann::json::object();
  for (const char* key : keys) {
    if (root.contains(key)) kept[key] = root[key];
  }
  return kept.dump(2) + "\n";
}

std::string with_config_number(std::string_view text, const char* key, std::optional<int64_t> value) {
  nlohmann::json root = parse_for_editing(text);
  root[key] = value ? nlohmann::json(*value) : nlohmann::json();
  return root.dump(2) + "\n";
}

std::string with_config_map(std::string_view text, const char* key, const std::map<std::string, std::string>& members) {
  nlohmann::json root = parse_for_editing(text);
  root.erase(key);
  for (const auto& [name, value] : members) root[key][name] = value;
  return root.dump(2) + "\n";
}

}  // namespace weft::detail
