#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "weft/models/config_json.h"
#include "weft/models/family.h"
#include "weft/models/gemma3.h"
#include "weft/models/llama_json.h"

namespace weft::detail {
namespace {

/// Every `pattern`th layer sees all the tokens before it, and the others have the window.
std::vector<int64_t> windows_by_pattern(int64_t layers, int64_t pattern, int64_t window) {
  std::vector<int64_t> windows(layers, window);
  for (int64_t layer = pattern - 1; layer < layers; layer += pattern) windows[layer] = 0;
  return windows;
}

std::vector<int64_t> parse_gemma_windows(const JsonField& root, int64_t layers) {
  const JsonField size = root["sliding_window"], types = root["layer_types"];
  const int64_t window = size_or(size, 4096, INT32_MAX);
  const std::vector<int64_t> windows =
      types ? parse_layer_types(types, layers, window)
            : windows_by_pattern(layers, size_or(root["sliding_window_pattern"], 6, INT32_MAX), window);
  if (size.present() && !size && std::ranges::max(windows) > 0) size.refuse("some layers have sliding attention");
  return windows;
}

/// transformers 5 has an object for each type of layer in `rope_parameters`. Earlier releases have `rope_theta` and
/// `rope_scaling` for the layers without a window, and `rope_local_base_freq` for the others.
void parse_gemma_ropes(const JsonField& root, Gemma3Config& config) {
  LlamaConfig& decoder = config.decoder;
  decoder.rope_theta = parse_rope_theta(root["rope_theta"], decoder.rope_theta);
  config.local_rope_theta = parse_rope_theta(root["rope_local_base_freq"], config.local_rope_theta);
  const auto take = [&](const JsonField& rope, double& theta, RopeScaling& scaling) {
    if (!rope || rope.members().empty()) return;
    theta = parse_rope_theta(rope["rope_theta"], theta);
    scaling = parse_rope_scaling(root, rope);
    if (!scaling.truncate) rope["truncate"].refuse("transformers 5 ignores that in a Gemma 3; take it out");
    if (const JsonField outer = root["original_max_position_embeddings"];
        outer && scaling.kind == RopeScaling::Kind::yarn)
      outer.refuse("transformers 5 ignores that in a Gemma 3; move it beside the scaling's factor");
  };
  if (const JsonField by_type = root["rope_parameters"]) {
    for (const auto& [type, rope] : by_type.members()) {
      if (type != "full_attention" && type != "sliding_attention")
        by_type.refuse(R"(Gemma 3 has its settings under "full_attention" and "sliding_attention")");
    }
    take(by_type["full_attention"], decoder.rope_theta, decoder.rope_scaling);
    take(by_type["sliding_attention"], config.local_rope_theta, config.local_rope_scaling);
  }
  const JsonField old = root["rope_scaling"];
  if (old && !old.members().empty() && !old["rope_type"])
    old.refuse(R"(transformers reads Gemma 3's kind of scaling only from a key "rope_type")");
  take(old, decoder.rope_theta, decoder.rope_scaling);
}

Gemma3Config parse_gemma3(const JsonField& root) {
  for (const char* key : {"attn_logit_softcapping", "final_logit_softcapping"}) {
    if (root[key]) root[key].refuse("weft doesn't cap logits, which no published Gemma 3 does");
  }
  if (const JsonField field = root["use_bidirectional_attention"]; flag_or(field, false))
    field.refuse("weft's Gemma 3 is causal");

  const bool bias = flag_or(root["attention_bias"], false);
  Gemma3Config config{.decoder = {.family = "gemma3_text",
                                  .vocab_size = 262208,
                                  .hidden_size = 2304,
                                  .intermediate_size = 9216,
                                  .layers = 26,
                                  .heads = 8,
                                  .kv_heads = 4,
                                  .head_dim = 256,
                                  .tie_embeddings = true,
                                  .qkv_bias = bias,
                                  .output_bias = bias,
                                  .qk_norm = true,
                                  .padding_token = 0,
                                  .rope_theta = 1e6},
                      .activation = parse_gelu(root["hidden_activation"])};
  parse_llama_shape(root, config.decoder);
  config.decoder.windows = parse_gemma_windows(root, config.decoder.layers);
  parse_gemma_ropes(root, config);
  if (const JsonField field = root["query_pre_attn_scalar"])
    config.query_scalar = static_cast<double>(field.integer(1, INT32_MAX));
  return config;
}

ModelTraits read_gemma3(const JsonField& root) {
  const LlamaConfig decoder = parse_gemma3(root).decoder;
  ModelTraits traits{.vocab_size = decoder.vocab_size,
                     .max_positions = size_or(root["max_position_embeddings"], 131072, INT64_MAX)};
  if (decoder.hidden_size % decoder.heads != 0) {
    traits.export_problem = fmt::format(
        "transformers 5 doesn't load a Gemma 3 whose hidden size ({}) is no multiple of its heads ({}). Change either",
        decoder.hidden_size, decoder.heads);
  }
  return traits;
}

void write_gemma_windows(const LlamaConfig& decoder, nlohmann::json& root) {
  const int64_t window = std::ranges::max(decoder.windows);
  if (window > 0) root["sliding_window"] = window;
  root["layer_types"] = layer_types_json(decoder);
  // The first releases of transformers with Gemma 3 read only the pattern.
  const int64_t pattern = std::ranges::find(decoder.windows, 0) - decoder.windows.begin() + 1;
  root.erase("sliding_window_pattern");
  if (windows_by_pattern(decoder.layers, pattern, window) == decoder.windows) root["sliding_window_pattern"] = pattern;
}

void write_gemma3(const JsonField& source, nlohmann::json& root) {
  const Gemma3Config config = parse_gemma3(source);
  const LlamaConfig& decoder = config.decoder;
  write_llama_shape(decoder, root);
  write_gemma_windows(decoder, root);
  root["attention_bias"] = decoder.output_bias;
  root["query_pre_attn_scalar"] = static_cast<int64_t>(config.query_scalar);
  root["hidden_activation"] = config.activation == Gelu::tanh ? "gelu_pytorch_tanh" : "gelu";

  nlohmann::json global = rope_scaling_json(decoder.rope_scaling), local = rope_scaling_json(config.local_rope_scaling);
  root["rope_scaling"] = decoder.rope_scaling.kind == RopeScaling::Kind::none ? nlohmann::json() : global;
  root["rope_theta"] = global["rope_theta"] = decoder.rope_theta;
  root["rope_local_base_freq"] = local["rope_theta"] = config.local_rope_theta;
  root["rope_parameters"] = {{"full_attention", global}, {"sliding_attention", local}};
}

}  // namespace

const ModelFamily& gemma3_family() {
  static const ModelFamily family{.read_config = read_gemma3,
                                  .write_config = write_gemma3,
                                  .build = [](const JsonField& config) -> std::unique_ptr<LanguageModel> {
                                    return std::make_unique<Gemma3>(parse_gemma3(config));
                                  },
                                  .prefix = "model."};
  return family;
}

}  // namespace weft::detail
