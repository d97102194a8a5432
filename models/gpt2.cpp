#include "weft/models/gpt2.h"

#include <cmath>

#include "weft/runtime/error.h"

namespace weft {
namespace {

LinearOptions inner_layer(const Gpt2Config& config) { return {.bias = true, .deviation = config.init_deviation}; }

LinearOptions residual_layer(const Gpt2Config& config) {
  return {.bias = true, .deviation = config.init_deviation / std::sqrt(2 * static_cast<float>(config.layers))};
}

double score_scale(const Gpt2Config& config, int64_t layer) {
  const double scale = config.scale_by_head_dim ? 1 / std::sqrt(static_cast<double>(config.head_dim())) : 1;
  return config.scale_by_layer ? scale / static_cast<double>(layer + 1) : scale;
}

}  // namespace

Gpt2Attention::Gpt2Attention(const Gpt2Config& config, int64_t layer)
    : q_proj(config.hidden_size, config.hidden_size, inner_layer(config)),
      k_proj(config.hidden_size, config.hidden_size, inner_layer(config)),
      v_proj(config.hidden_size, config.hidden_size, inner_layer(config)),
      c_proj(config.hidden_size, config.hidden_size, residual_layer(config)),
      head_dim_(config.head_dim()),
      scale_(score_scale(config, layer)) {
  register_modules({{"q_proj", q_proj}, {"k_proj", k_proj}, {"v_proj", v_proj}, {"c_proj", c_proj}});
}

DTensor Gpt2Attention::forward(const DTensor& x, const TokenRows& rows) const {
  const std::vector<DTensor> qkv = project(x, {q_proj, k_proj, v_proj});
  return c_proj(attention(qkv[0], qkv[1], qkv[2],
                          {.seq = rows.seq, .head_dim = head_dim_, .scale = scale_, .positions = rows.positions}));
}

Gpt2Mlp::Gpt2Mlp(const Gpt2Config& config)
    : c_fc(config.hidden_size, config.intermediate_size, inner_layer(config)),
      c_proj(config.intermediate_size, config.hidden_size, residual_layer(config)),
      activation_(config.activation) {
  register_modules({{"c_fc", c_fc}, {"c_proj", c_proj}});
}

Gpt2Block::Gpt2Block(const Gpt2Config& config, int64_t layer)
    : ln_1(config.hidden_size, {config.norm_epsilon}),
      attn(config, layer),
      ln_2(config.hidden_size, {config.norm_epsilon}),
      mlp(config) {
  register_modules({{"ln_1", ln_1}, {"attn", attn}, {"ln_2", ln_2}, {"mlp", mlp}});
}

DTensor Gpt2Block::forward(const DTensor& x, const TokenRows& rows) const {
  const auto [normed, residual] = ln_2(x, attn(ln_1(x), rows));
  return residual + mlp(normed);
}

Gpt2::Gpt2(const Gpt2Config& config)
    : LanguageModel({config.vocab_size, config.hidden_size, config.layers * config.hidden_size}, config.init_deviation),
      config(config),
      wte(config.vocab_size, config.hidden_size, {config.init_deviation}),
      wpe(config.positions, config.hidden_size, {config.init_deviation}),
      ln_f(config.hidden_size, {config.norm_epsilon}) {
  check(config.heads > 0 && config.hidden_size % config.heads == 0, "Gpt2: {} heads don't divide a hidden size of {}.",
        config.heads, config.hidden_size);
  for (int64_t layer = 0; layer < config.layers; ++layer) h.emplace_back(config, layer);
  if (config.tie_embeddings) lm_head.weight = wte.weight;
  register_modules({{"wte", wte}, {"wpe", wpe}, {"h", h}, {"ln_f", ln_f}, {"lm_head", lm_head}});
}

DTensor Gpt2::hidden_states(const DTensor& tokens, const TokenRows& rows) const {
  check(rows.seq <= config.positions,
        "Gpt2: a sequence of {} tokens is longer than the {} positions that the model has; use shorter ones.", rows.seq,
        config.positions);
  DTensor x = wte(flatten(tokens));
  x = x + wpe(flatten(rows.positions ? rows.positions : positions(tokens)));
  for (const Gpt2Block& block : h) x = block(x, rows);
  return ln_f(x);
}

}  // namespace weft
