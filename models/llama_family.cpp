#include <algorithm>
#include <nlohmann/json.hpp>

#include "weft/models/config_json.h"
#include "weft/models/family.h"
#include "weft/models/llama.h"
#include "weft/models/llama_json.h"
#include "weft/models/llama_variant.h"
#include "weft/runtime/error.h"

namespace weft::detail {
namespace {

using Setting = LlamaVariant::Setting;

constexpr LlamaVariant kLlamaVariants[] = {
    {.type = "llama", .default_positions = 2048, .qkv_bias = Setting::by_key, .has_mlp_bias_key = true},
    {.type = "mistral", .default_kv_heads = 8, .default_positions = 131072, .windows = Setting::always},
    {.type = "qwen2",
     .default_kv_heads = 32,
     .default_positions = 32768,
     .qkv_bias = Setting::always,
     .windows = Setting::by_key},
    {.type = "qwen3",
     .default_kv_heads = 32,
     .default_head_dim = 128,
     .default_positions = 32768,
     .qkv_bias = Setting::by_key,
     .windows = Setting::by_key,
     .qk_norm = true},
};

const LlamaVariant& variant_named(std::string_view type) {
  const LlamaVariant* found = std::ranges::find(kLlamaVariants, type, &LlamaVariant::type);
  check(found != std::end(kLlamaVariants),
        "a Llama's family is one of llama, mistral, qwen2 and qwen3, not \"{}\". open_model opens any family.", type);
  return *found;
}

bool is_on(Setting setting, const JsonField& key) {
  return setting == Setting::always || (setting == Setting::by_key && flag_or(key, false));
}

void parse_rope(const JsonField& root, LlamaConfig& config) {
  config.rope_theta = parse_rope_theta(root["rope_theta"], config.rope_theta);
  const JsonField old = root["rope_scaling"];
  const JsonField rope = old && !old.members().empty() ? old : root["rope_parameters"];
  if (!rope) return;
  if (rope["full_attention"] || rope["sliding_attention"]) rope.refuse("this family uses one RoPE for all layers");
  config.rope_theta = parse_rope_theta(rope["rope_theta"], config.rope_theta);
  config.rope_scaling = parse_rope_scaling(root, rope);
}

std::vector<int64_t> parse_windows(const JsonField& root, const LlamaVariant& variant, int64_t layers) {
  if (!is_on(variant.windows, root["use_sliding_window"])) return {};
  const JsonField size = root["sliding_window"], types = root["layer_types"], full = root["max_window_layers"];
  const int64_t window = size ? size.integer(1, INT32_MAX) : size.present() ? 0 : variant.default_window;
  std::vector<int64_t> windows;
  if (variant.one_window) {
    windows.assign(layers, window);
  } else if (types) {
    windows = parse_layer_types(types, layers, window);
  } else {
    const int64_t full_layers = variant.windows == Setting::always ? 0 : full ? full.integer(0, INT32_MAX) : 28;
    for (int64_t layer = 0; layer < layers; ++layer) windows.push_back(layer < full_layers ? 0 : window);
  }
  return std::ranges::max(windows) > 0 ? windows : std::vector<int64_t>{};
}

/// Old releases read only the top-level keys and new ones prefer `rope_parameters`, so both are written.
void write_rope(const LlamaConfig& config, nlohmann::json& root) {
  const RopeScaling& scaling = config.rope_scaling;
  nlohmann::json rope = rope_scaling_json(scaling);
  root["rope_scaling"] = scaling.kind == RopeScaling::Kind::none ? nlohmann::json() : rope;
  // Releases up to 4.42 accept exactly these two keys.
  if (scaling.kind == RopeScaling::Kind::linear)
    root["rope_scaling"] = {{"type", "linear"}, {"factor", scaling.factor}};
  root["rope_theta"] = rope["rope_theta"] = config.rope_theta;
  root["rope_parameters"] = rope;
}

void write_windows(const LlamaConfig& config, const LlamaVariant& variant, nlohmann::json& root) {
  if (variant.windows == Setting::never) return;
  const int64_t window = config.windows.empty() ? 0 : std::ranges::max(config.windows);
  root["sliding_window"] = window > 0 ? nlohmann::json(window) : nlohmann::json();
  root.erase("layer_types");
  const auto full_layers = std::ranges::count(config.windows, 0);
  if (variant.windows == Setting::by_key) root["use_sliding_window"] = window > 0;
  if (window == 0 || variant.one_window || (variant.windows == Setting::always && full_layers == 0)) return;
  root["max_window_layers"] = full_layers;
  root["layer_types"] = layer_types_json(config);
}

}  // namespace

void write_llama_variant(const LlamaConfig& config, const LlamaVariant& variant, nlohmann::json& root) {
  write_llama_shape(config, root);
  if (variant.qkv_bias == Setting::by_key) root["attention_bias"] = config.output_bias;
  if (variant.has_mlp_bias_key) root["mlp_bias"] = config.mlp_bias;
  write_rope(config, root);
  write_windows(config, variant, root);
}

ModelTraits llama_traits(const JsonField& root, const LlamaConfig& config, const LlamaVariant& variant) {
  const JsonField positions = root["max_position_embeddings"];
  ModelTraits traits{.vocab_size = config.vocab_size,
                     .max_positions = positions ? positions.integer(0, INT64_MAX) : variant.default_positions};
  if (config.family == "llama" && config.hidden_size % config.heads != 0) {
    traits.export_problem = fmt::format(
        R"(transformers 5 doesn't load a "llama" whose hidden size ({}) is no multiple of its heads ({}). Without )"
        R"(biases, "model_type": "mistral" with "sliding_window": null is the same model, and loads)",
        config.hidden_size, config.heads);
  }
  return traits;
}

LlamaConfig parse_llama_variant(const JsonField& root, const LlamaVariant& variant) {
  if (const JsonField field = root["hidden_act"]; field && field.string() != "silu" && field.string() != "swish") {
    field.refuse("weft implements only \"silu\"");
  }
  LlamaConfig config{.family = std::string(variant.type),
                     .intermediate_size = variant.default_intermediate_size,
                     .kv_heads = variant.default_kv_heads,
                     .head_dim = variant.default_head_dim,
                     .norm_epsilon = variant.default_epsilon,
                     .qkv_bias = is_on(variant.qkv_bias, root["attention_bias"]),
                     .mlp_bias = variant.has_mlp_bias_key && flag_or(root["mlp_bias"], false),
                     .qk_norm = variant.qk_norm,
                     .rope_theta = variant.default_theta};
  config.output_bias = config.qkv_bias && variant.qkv_bias == Setting::by_key;
  parse_llama_shape(root, config);
  parse_rope(root, config);
  config.windows = parse_windows(root, variant, config.layers);
  return config;
}

LlamaConfig parse_llama_config(const JsonField& root) {
  return parse_llama_variant(root, variant_named(root["model_type"].string()));
}

std::string llama_config_json(const LlamaConfig& config) {
  nlohmann::json root = {{"model_type", config.family}};
  write_llama_variant(config, variant_named(config.family), root);
  std::string text = root.dump();
  check(parse_llama_config(JsonField::parse(text, "the exported config.json")) == config,
        "a {} model in transformers can't have this model's biases, norms or windows; choose another family.",
        config.family);
  return text;
}

namespace {

ModelTraits read_llama(const JsonField& root) {
  const LlamaConfig config = parse_llama_config(root);
  return llama_traits(root, config, variant_named(config.family));
}

void write_llama(const JsonField& source, nlohmann::json& root) {
  const LlamaConfig config = parse_llama_config(source);
  write_llama_variant(config, variant_named(config.family), root);
}

}  // namespace

const ModelFamily& llama_family() {
  static const ModelFamily family{.read_config = read_llama,
                                  .write_config = write_llama,
                                  .build = [](const JsonField& config) -> std::unique_ptr<LanguageModel> {
                                    return std::make_unique<Llama>(parse_llama_config(config));
                                  },
                                  .prefix = "model.",
                                  .unread_buffers = {"**.rotary_emb.inv_freq"}};
  return family;
}

}  // namespace weft::detail
