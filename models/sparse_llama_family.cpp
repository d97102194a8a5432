#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "weft/models/config_json.h"
#include "weft/models/family.h"
#include "weft/models/llama_variant.h"
#include "weft/models/sparse_llama.h"

namespace weft::detail {
namespace {

constexpr LlamaVariant kQwen3MoeVariant{.type = "qwen3_moe",
                                        .default_intermediate_size = 6144,
                                        .default_kv_heads = 4,
                                        .default_positions = 32768,
                                        .qkv_bias = LlamaVariant::Setting::by_key,
                                        .windows = LlamaVariant::Setting::by_key,
                                        .one_window = true,
                                        .qk_norm = true};
constexpr LlamaVariant kMixtralVariant{.type = "mixtral",
                                       .default_kv_heads = 8,
                                       .default_positions = 131072,
                                       .default_window = 0,
                                       .default_epsilon = 1e-5F,
                                       .default_theta = 1e6,
                                       .windows = LlamaVariant::Setting::always,
                                       .one_window = true};

bool is_mixtral(const JsonField& root) { return root["model_type"].string() == kMixtralVariant.type; }
const LlamaVariant& sparse_variant(const JsonField& root) {
  return is_mixtral(root) ? kMixtralVariant : kQwen3MoeVariant;
}

/// transformers 5 takes either key for either family.
JsonField expert_count_field(const JsonField& root) {
  const JsonField plain = root["num_experts"], local = root["num_local_experts"];
  if (plain && local && plain.integer(0, kMaxExperts) != local.integer(0, kMaxExperts))
    plain.refuse("num_local_experts means the same, and differs; keep one of them");
  return plain ? plain : local;
}

std::vector<int64_t> parse_dense_layers(const JsonField& root, int64_t layers) {
  std::vector<bool> listed(layers);
  if (const JsonField list = root["mlp_only_layers"]) {
    // transformers ignores an index that no layer has, as in a model that was cut short.
    for (const JsonField& element : list.elements()) {
      if (const int64_t layer = element.integer(0, INT32_MAX); layer < layers) listed[layer] = true;
    }
  }
  const int64_t step = size_or(root["decoder_sparse_step"], 1, INT32_MAX);
  std::vector<int64_t> dense;
  for (int64_t layer = 0; layer < layers; ++layer) {
    if (listed[layer] || (layer + 1) % step != 0) dense.push_back(layer);
  }
  return dense;
}

SparseLlamaConfig parse_sparse_llama(const JsonField& root) {
  constexpr int64_t kMostInAStack = int64_t{1} << 40;
  const bool mixtral = is_mixtral(root);
  const JsonField count = expert_count_field(root), top_k = root["num_experts_per_tok"];
  SparseLlamaConfig config{.decoder = parse_llama_variant(root, sparse_variant(root)),
                           .experts = size_or(count, mixtral ? 8 : 128, kMaxExperts),
                           .top_k = size_or(top_k, mixtral ? 2 : 8, kMaxExperts)};
  if (config.top_k > config.experts)
    top_k.refuse(fmt::format("a token can't go to {} of {} experts", config.top_k, config.experts));
  config.expert_width =
      mixtral ? config.decoder.intermediate_size : size_or(root["moe_intermediate_size"], 768, kMaxWidth);
  if (config.experts * config.expert_width * config.decoder.hidden_size > kMostInAStack)
    count.refuse("no layer has that many parameters");
  config.normalize = mixtral || flag_or(root["norm_topk_prob"], false);
  if (!mixtral) config.dense_layers = parse_dense_layers(root, config.decoder.layers);
  config.balance_weight = number_or(root[kBalanceWeightKey], config.balance_weight, kMostBalanceWeight);
  return config;
}

ModelTraits read_sparse_llama(const JsonField& root) {
  const SparseLlamaConfig config = parse_sparse_llama(root);
  ModelTraits traits = llama_traits(root, config.decoder, sparse_variant(root));
  if (config.sparse_layers() == 0) return traits;
  traits.experts = config.experts;
  traits.balance_weight = config.balance_weight;
  if (const float jitter = is_mixtral(root) ? number_or(root["router_jitter_noise"], 0, 1e6) : 0; jitter > 0)
    traits.training_notice = fmt::format("Mixtral trains without its router_jitter_noise ({}).", jitter);
  return traits;
}

/// transformers 4 reads the number of experts from one key in each family.
void write_sparse_llama(const JsonField& source, nlohmann::json& root) {
  const SparseLlamaConfig config = parse_sparse_llama(source);
  const bool mixtral = is_mixtral(source);
  write_llama_variant(config.decoder, sparse_variant(source), root);
  root.erase(mixtral ? "num_experts" : "num_local_experts");
  root[mixtral ? "num_local_experts" : "num_experts"] = config.experts;
  root["num_experts_per_tok"] = config.top_k;
  if (mixtral) return;
  root["moe_intermediate_size"] = config.expert_width;
  root["norm_topk_prob"] = config.normalize;
  root["decoder_sparse_step"] = 1;
  root["mlp_only_layers"] = config.dense_layers;
}

std::string with_part_renamed(std::string path, std::string_view from, std::string_view to) {
  if (const size_t at = path.find(from); at != std::string::npos) path.replace(at, from.size(), to);
  return path;
}

/// By default, transformers saves a linear layer for each expert.
StoredName qwen3_moe_stored_name(const std::string& path) {
  if (!path_matches("layers.*.mlp.experts.*", path)) return {path};
  return {.name = with_part_renamed(path, ".experts.", ".experts.*.") + ".weight", .unstacked = true};
}

StoredName mixtral_stored_name(const std::string& path) {
  StoredName stored = qwen3_moe_stored_name(path);
  for (const auto& [ours, theirs] : {std::pair{".mlp.", ".block_sparse_moe."},
                                     {".gate_proj.", ".w1."},
                                     {".down_proj.", ".w2."},
                                     {".up_proj.", ".w3."}}) {
    stored.name = with_part_renamed(stored.name, ours, theirs);
  }
  return stored;
}

/// In memory, transformers 5 stacks the experts of both families, and has each one's gate and up in one matrix.
StoredName fused_stored_name(const std::string& path) {
  constexpr std::string_view kFused = ".experts.gate_up_proj";
  return {with_part_renamed(with_part_renamed(path, ".experts.gate_proj", kFused), ".experts.up_proj", kFused)};
}

ModelFamily sparse_llama_family(Naming stored_name) {
  return {.read_config = read_sparse_llama,
          .write_config = write_sparse_llama,
          .build = [](const JsonField& config) -> std::unique_ptr<LanguageModel> {
            return std::make_unique<SparseLlama>(parse_sparse_llama(config));
          },
          .prefix = "model.",
          .stored_name = stored_name,
          .other_stored_name = fused_stored_name,
          .unread_buffers = {"**.rotary_emb.inv_freq"}};
}

}  // namespace

const ModelFamily& qwen3_moe_family() {
  static const ModelFamily family = sparse_llama_family(qwen3_moe_stored_name);
  return family;
}

const ModelFamily& mixtral_family() {
  static const ModelFamily family = sparse_llama_family(mixtral_stored_name);
  return family;
}

}  // namespace weft::detail
