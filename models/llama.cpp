#include "weft/models/llama.h"

namespace weft {

LlamaAttention::LlamaAttention(const LlamaConfig& config, int64_t layer, Rope rope,
                               const LlamaAttentionOptions& options)
    : q_proj(config.hidden_size, config.heads * config.head_dim, {config.qkv_bias, config.init_deviation}),
      k_proj(config.hidden_size, config.kv_heads * config.head_dim, {config.qkv_bias, config.init_deviation}),
      v_proj(config.hidden_size, config.kv_heads * config.head_dim, {config.qkv_bias, config.init_deviation}),
      o_proj(config.heads * config.head_dim, config.hidden_size, {config.output_bias, config.init_deviation}),
      rope_(std::move(rope)),
      window_(config.window(layer)),
      scale_(options.scale) {
  register_modules({{"q_proj", q_proj}, {"k_proj", k_proj}, {"v_proj", v_proj}, {"o_proj", o_proj}});
  if (config.qk_norm) {
    register_modules({{"q_norm", q_norm.emplace(config.head_dim, config.norm_epsilon, options.norm_offset)},
                      {"k_norm", k_norm.emplace(config.head_dim, config.norm_epsilon, options.norm_offset)}});
  }
}

DTensor LlamaAttention::forward(const DTensor& x, const TokenRows& rows) const {
  const std::vector<DTensor> qkv = project(x, {q_proj, k_proj, v_proj});
  const DTensor q = q_norm ? (*q_norm)(qkv[0]) : qkv[0];
  const DTensor k = k_norm ? (*k_norm)(qkv[1]) : qkv[1];
  // A hook on a module that made q or k may have kept it, or have put a tensor of its own in its place.
  const bool hooked = q_norm ? q_norm->has_hooks() || k_norm->has_hooks() : q_proj.has_hooks() || k_proj.has_hooks();
  return o_proj(attention(q, k, qkv[2],
                          {.seq = rows.seq,
                           .head_dim = rope_.head_dim(),
                           .rope = &rope_,
                           .window = window_,
                           .in_place = !hooked,
                           .scale = scale_,
                           .positions = rows.positions}));
}

LlamaMlp::LlamaMlp(const LlamaConfig& config)
    : gate_proj(config.hidden_size, config.intermediate_size, {config.mlp_bias, config.init_deviation}),
      up_proj(config.hidden_size, config.intermediate_size, {config.mlp_bias, config.init_deviation}),
      down_proj(config.intermediate_size, config.hidden_size, {config.mlp_bias, config.init_deviation}) {
  register_modules({{"gate_proj", gate_proj}, {"up_proj", up_proj}, {"down_proj", down_proj}});
}

DTensor LlamaMlp::forward(const DTensor& x, const DTensor& residual) const {
  const DTensor hidden = project_swiglu(x, gate_proj, up_proj);
  return residual ? down_proj(hidden, residual) : down_proj(hidden);
}

LlamaBlock::LlamaBlock(const LlamaConfig& config, int64_t layer, const Rope& rope)
    : input_layernorm(config.hidden_size, config.norm_epsilon),
      self_attn(config, layer, rope),
      post_attention_layernorm(config.hidden_size, config.norm_epsilon),
      mlp(config) {
  register_modules({{"input_layernorm", input_layernorm},
                    {"self_attn", self_attn},
                    {"post_attention_layernorm", post_attention_layernorm},
                    {"mlp", mlp}});
}

DTensor LlamaBlock::forward(const DTensor& x, const TokenRows& rows) const {
  const DTensor attended = self_attn(input_layernorm(x), rows);
  const auto [normed, residual] = post_attention_layernorm(x, attended);
  return mlp.added_to(residual, normed);
}

Llama::Llama(const LlamaConfig& config)
    : LanguageModel({config.vocab_size, config.hidden_size, config.query_features()}, config.init_deviation),
      config(config),
      embed_tokens(config.vocab_size, config.hidden_size, {config.init_deviation, config.padding_token}),
      norm(config.hidden_size, config.norm_epsilon) {
  const Rope rope = config.rope();
  for (int64_t layer = 0; layer < config.layers; ++layer) layers.emplace_back(config, layer, rope);
  if (config.tie_embeddings) lm_head.weight = embed_tokens.weight;
  register_modules({{"embed_tokens", embed_tokens}, {"layers", layers}, {"norm", norm}, {"lm_head", lm_head}});
}

DTensor Llama::hidden_states(const DTensor& tokens, const TokenRows& rows) const {
  DTensor x = embed_tokens(flatten(tokens));
  for (const LlamaBlock& layer : layers) x = layer(x, rows);
  return norm(x);
}

}  // namespace weft
