#include "weft/models/gemma3.h"

#include <cmath>

#include "weft/models/llama_plan.h"

namespace weft {
namespace {

/// The kernel adds it to the weight in f32. In bf16, 1 + weight would lose most of a small weight's digits.
constexpr float kGemmaNormOffset = 1;

RmsNorm gemma_norm(const Gemma3Config& config) {
  return RmsNorm(config.decoder.hidden_size, config.decoder.norm_epsilon, kGemmaNormOffset);
}

Linear gemma_projection(const Gemma3Config& config, int64_t in, int64_t out) {
  return {in, out, {.bias = config.decoder.mlp_bias, .deviation = config.decoder.init_deviation}};
}

}  // namespace

Gemma3Mlp::Gemma3Mlp(const Gemma3Config& config)
    : gate_proj(gemma_projection(config, config.decoder.hidden_size, config.decoder.intermediate_size)),
      up_proj(gemma_projection(config, config.decoder.hidden_size, config.decoder.intermediate_size)),
      down_proj(gemma_projection(config, config.decoder.intermediate_size, config.decoder.hidden_size)),
      activation_(config.activation) {
  register_modules({{"gate_proj", gate_proj}, {"up_proj", up_proj}, {"down_proj", down_proj}});
}

DTensor Gemma3Mlp::forward(const DTensor& x) const {
  const std::vector<DTensor> gate_up = project(x, {gate_proj, up_proj});
  return down_proj(gelu(gate_up[0], activation_) * gate_up[1]);
}

Gemma3Block::Gemma3Block(const Gemma3Config& config, int64_t layer, const Rope& rope)
    : input_layernorm(gemma_norm(config)),
      self_attn(config.decoder, layer, rope,
                {.scale = 1 / std::sqrt(config.query_scalar), .norm_offset = kGemmaNormOffset}),
      post_attention_layernorm(gemma_norm(config)),
      pre_feedforward_layernorm(gemma_norm(config)),
      mlp(config),
      post_feedforward_layernorm(gemma_norm(config)) {
  register_modules({{"input_layernorm", input_layernorm},
                    {"self_attn", self_attn},
                    {"post_attention_layernorm", post_attention_layernorm},
                    {"pre_feedforward_layernorm", pre_feedforward_layernorm},
                    {"mlp", mlp},
                    {"post_feedforward_layernorm", post_feedforward_layernorm}});
}

DTensor Gemma3Block::forward(const DTensor& x, const TokenRows& rows) const {
  const DTensor attended = post_attention_layernorm(self_attn(input_layernorm(x), rows));
  const auto [normed, residual] = pre_feedforward_layernorm(x, attended);
  return residual + post_feedforward_layernorm(mlp(normed));
}

Gemma3::Gemma3(const Gemma3Config& config)
    : LanguageModel({config.decoder.vocab_size, config.decoder.hidden_size, config.decoder.query_features()},
                    config.decoder.init_deviation),
      config(config),
      embed_tokens(config.decoder.vocab_size, config.decoder.hidden_size,
                   {config.decoder.init_deviation, config.decoder.padding_token}),
      norm(gemma_norm(config)) {
  const LlamaConfig& decoder = config.decoder;
  const Rope global = decoder.rope();
  const Rope local = config.local_rope_scaling.rope(decoder.head_dim, config.local_rope_theta);
  for (int64_t layer = 0; layer < decoder.layers; ++layer)
    layers.emplace_back(config, layer, decoder.window(layer) > 0 ? local : global);
  if (decoder.tie_embeddings) lm_head.weight = embed_tokens.weight;
  register_modules({{"embed_tokens", embed_tokens}, {"layers", layers}, {"norm", norm}, {"lm_head", lm_head}});
}

DTensor Gemma3::hidden_states(const DTensor& tokens, const TokenRows& rows) const {
  DTensor x = embed_tokens(flatten(tokens)) * std::sqrt(static_cast<float>(config.decoder.hidden_size));
  for (const Gemma3Block& layer : layers) x = layer(x, rows);
  return norm(x);
}

ModelPlan Gemma3::plan(const MeshShape& mesh) const { return detail::llama_plan(config.decoder, mesh); }

}  // namespace weft
