#include "weft/models/presets.h"

#include <fmt/format.h>

namespace weft::detail {
namespace {

struct Preset {
  std::string_view name;
  int vocab_size, hidden_size, intermediate_size, layers, heads, kv_heads;
  const char* settings;
  bool has_llama_keys = true;  ///< Otherwise the settings are the whole config.
};

constexpr const char* kPlainLlama = R"("model_type": "llama", "rms_norm_eps": 1e-5, "max_position_embeddings": 8192)";
constexpr const char* kLlama3 =
    R"("model_type": "llama", "rms_norm_eps": 1e-5, "max_position_embeddings": 8192, "rope_theta": 5e5, )"
    R"("bos_token_id": 128000, "eos_token_id": 128001)";
constexpr const char* kQwen2 =
    R"("model_type": "qwen2", "max_position_embeddings": 32768, "rope_theta": 1e6, "tie_word_embeddings": true, )"
    R"("bos_token_id": 151643, "eos_token_id": 151643)";
constexpr const char* kGemma3 =
    R"("model_type": "gemma3_text", "max_position_embeddings": 32768, "sliding_window": 512, "pad_token_id": 0, )"
    R"("bos_token_id": 2, "eos_token_id": 1)";
constexpr const char* kSmallMoe =
    R"("model_type": "qwen3_moe", "rms_norm_eps": 1e-5, "max_position_embeddings": 8192, "num_experts": 32, )"
    R"("num_experts_per_tok": 4, "moe_intermediate_size": 352, "norm_topk_prob": true)";
constexpr const char* kQwen3Moe =
    R"("model_type": "qwen3_moe", "max_position_embeddings": 40960, "rope_theta": 1e6, "head_dim": 128, )"
    R"("num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": true, )"
    R"("bos_token_id": 151643, "eos_token_id": 151645)";
constexpr const char* kGpt2 =
    R"("model_type": "gpt2", "embd_pdrop": 0, "attn_pdrop": 0, "resid_pdrop": 0, "bos_token_id": 50256, )"
    R"("eos_token_id": 50256)";

constexpr Preset kPresets[] = {
    {"tiny", 256, 128, 384, 4, 4, 2, kPlainLlama},
    {"small", 8192, 512, 1408, 6, 8, 4, kPlainLlama},
    {"small-moe", 8192, 512, 1408, 6, 8, 4, kSmallMoe},
    {"medium", 32000, 768, 2048, 12, 12, 4, kPlainLlama},
    {"large", 128256, 2048, 8192, 16, 32, 8, kPlainLlama},
    {"qwen2.5-0.5b", 151936, 896, 4864, 24, 14, 2, kQwen2},
    {"qwen2.5-1.5b", 151936, 1536, 8960, 28, 12, 2, kQwen2},
    {"qwen3-30b-a3b", 151936, 2048, 6144, 48, 32, 4, kQwen3Moe},
    {"llama3-8b", 128256, 4096, 14336, 32, 32, 8, kLlama3},
    {"llama3-70b", 128256, 8192, 28672, 80, 64, 8, kLlama3},
    {"llama3-405b", 128256, 16384, 53248, 126, 128, 8, kLlama3},
    {"gemma3-270m", 262144, 640, 2048, 18, 4, 1, kGemma3},
    {"gemma3-1b", 262144, 1152, 6912, 26, 4, 1, kGemma3},
    {.name = "gpt2", .settings = kGpt2, .has_llama_keys = false},
};

}  // namespace

std::optional<std::string> preset_config_json(std::string_view name) {
  for (const Preset& preset : kPresets) {
    if (preset.name != name) continue;
    if (!preset.has_llama_keys) return fmt::format("{{{}}}", preset.settings);
    return fmt::format(R"({{"vocab_size": {}, "hidden_size": {}, "intermediate_size": {}, "num_hidden_layers": {}, )"
                       R"("num_attention_heads": {}, "num_key_value_heads": {}, {}}})",
                       preset.vocab_size, preset.hidden_size, preset.intermediate_size, preset.layers, preset.heads,
                       preset.kv_heads, preset.settings);
  }
  return std::nullopt;
}

std::string preset_names() {
  std::string names;
  for (const Preset& preset : kPresets) names.append(names.empty() ? "" : ", ").append(preset.name);
  return names;
}

}  // namespace weft::detail
