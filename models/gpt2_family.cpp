#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "weft/models/config_json.h"
#include "weft/models/family.h"
#include "weft/models/gpt2.h"

namespace weft::detail {
namespace {

/// A size that has two keys. transformers prefers the second, which is the one that other families use.
struct Gpt2Size {
  const char* key;
  const char* common_key;
  int64_t Gpt2Config::* member;
  int64_t most;

  JsonField in(const JsonField& root) const { return root[root[common_key] ? common_key : key]; }
};

constexpr Gpt2Size kGpt2Heads{"n_head", "num_attention_heads", &Gpt2Config::heads, kMaxHeads};
constexpr Gpt2Size kGpt2Sizes[] = {{"n_positions", "max_position_embeddings", &Gpt2Config::positions, kMaxVocabulary},
                                   {"n_embd", "hidden_size", &Gpt2Config::hidden_size, kMaxWidth},
                                   {"n_layer", "num_hidden_layers", &Gpt2Config::layers, kMaxLayers},
                                   kGpt2Heads};

Gpt2Config parse_gpt2(const JsonField& root) {
  if (const JsonField field = root["add_cross_attention"]; flag_or(field, false))
    field.refuse("weft's GPT-2 has no cross attention");
  Gpt2Config config;
  for (const Gpt2Size& size : kGpt2Sizes) config.*size.member = size_or(size.in(root), config.*size.member, size.most);
  if (config.hidden_size % config.heads != 0)
    kGpt2Heads.in(root).refuse(fmt::format("{} heads don't divide the width, {}", config.heads, config.hidden_size));
  config.vocab_size = size_or(root["vocab_size"], config.vocab_size, kMaxVocabulary);
  config.intermediate_size = size_or(root["n_inner"], 4 * config.hidden_size, 4 * kMaxWidth);
  config.activation = parse_gelu(root["activation_function"]);
  config.norm_epsilon = number_or(root["layer_norm_epsilon"], config.norm_epsilon, 1);
  config.init_deviation = number_or(root["initializer_range"], config.init_deviation, 10);
  config.tie_embeddings = flag_or(root["tie_word_embeddings"], config.tie_embeddings);
  config.scale_by_head_dim = flag_or(root["scale_attn_weights"], config.scale_by_head_dim);
  config.scale_by_layer = flag_or(root["scale_attn_by_inverse_layer_idx"], config.scale_by_layer);
  return config;
}

ModelTraits read_gpt2(const JsonField& root) {
  constexpr float kDefaultDropout = 0.1F;
  const Gpt2Config config = parse_gpt2(root);
  ModelTraits traits{.vocab_size = config.vocab_size, .max_positions = config.positions, .learns_positions = true};
  std::string dropouts;
  for (const char* key : {"embd_pdrop", "attn_pdrop", "resid_pdrop"}) {
    if (const float rate = number_or(root[key], kDefaultDropout, 1); rate > 0)
      dropouts += fmt::format("{}{} {}", dropouts.empty() ? "" : ", ", key, rate);
  }
  if (!dropouts.empty())
    traits.training_notice = fmt::format("GPT-2 trains without its dropout ({}), as in nanoGPT.", dropouts);
  return traits;
}

void write_gpt2(const JsonField& source, nlohmann::json& root) {
  const Gpt2Config config = parse_gpt2(source);
  for (const Gpt2Size& size : kGpt2Sizes) {
    root[size.key] = config.*size.member;
    root.erase(size.common_key);
  }
  root["vocab_size"] = config.vocab_size;
  root["n_inner"] = config.intermediate_size;
  root["activation_function"] = config.activation == Gelu::tanh ? "gelu_new" : "gelu";
  root["layer_norm_epsilon"] = as_written(config.norm_epsilon);
  root["initializer_range"] = as_written(config.init_deviation);
  root["tie_word_embeddings"] = config.tie_embeddings;
  root["scale_attn_weights"] = config.scale_by_head_dim;
  root["scale_attn_by_inverse_layer_idx"] = config.scale_by_layer;
}

/// transformers has Q, K and V in one layer, and stores the weights of a block's layers as [in, out].
StoredName gpt2_stored_name(const std::string& path) {
  StoredName stored{path};
  for (const std::string_view projection : {".q_proj", ".k_proj", ".v_proj"}) {
    if (const size_t at = path.find(projection); at != std::string::npos)
      stored.name.replace(at, projection.size(), ".c_attn");
  }
  stored.transposed = path_matches("h.*.*.c_*.weight", stored.name);
  return stored;
}

}  // namespace

const ModelFamily& gpt2_family() {
  static const ModelFamily family{.read_config = read_gpt2,
                                  .write_config = write_gpt2,
                                  .build = [](const JsonField& config) -> std::unique_ptr<LanguageModel> {
                                    return std::make_unique<Gpt2>(parse_gpt2(config));
                                  },
                                  .prefix = "transformer.",
                                  .stored_name = gpt2_stored_name,
                                  .unread_buffers = {"**.attn.bias", "**.attn.masked_bias"}};
  return family;
}

}  // namespace weft::detail
