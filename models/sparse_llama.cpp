#include "weft/models/sparse_llama.h"

#include "weft/models/llama_plan.h"

namespace weft {

int64_t SparseLlamaConfig::sparse_layers() const {
  int64_t count = 0;
  for (int64_t layer = 0; layer < decoder.layers; ++layer) count += is_sparse(layer) ? 1 : 0;
  return count;
}

SparseLlamaBlock::SparseLlamaBlock(const SparseLlamaConfig& config, int64_t layer, const Rope& rope)
    : input_layernorm(config.decoder.hidden_size, config.decoder.norm_epsilon),
      self_attn(config.decoder, layer, rope),
      post_attention_layernorm(config.decoder.hidden_size, config.decoder.norm_epsilon) {
  if (config.is_sparse(layer)) {
    sparse.emplace(config.decoder.hidden_size, config.expert_width,
                   ExpertOptions{.experts = config.experts,
                                 .top_k = config.top_k,
                                 .normalize = config.normalize,
                                 .balance_weight = config.balance_weight,
                                 .layers = config.sparse_layers(),
                                 .deviation = config.decoder.init_deviation,
                                 .skip_padding = true});
  } else {
    dense.emplace(config.decoder);
  }
  register_modules({{"input_layernorm", input_layernorm},
                    {"self_attn", self_attn},
                    {"post_attention_layernorm", post_attention_layernorm},
                    {"mlp", sparse ? static_cast<Module&>(*sparse) : *dense}});
}

DTensor SparseLlamaBlock::forward(const DTensor& x, const TokenRows& rows) const {
  const auto [normed, residual] = post_attention_layernorm(x, self_attn(input_layernorm(x), rows));
  return sparse ? residual + (*sparse)(normed, rows) : dense->added_to(residual, normed);
}

SparseLlama::SparseLlama(const SparseLlamaConfig& config)
    : LanguageModel({config.decoder.vocab_size, config.decoder.hidden_size, config.decoder.query_features()},
                    config.decoder.init_deviation),
      config(config),
      embed_tokens(config.decoder.vocab_size, config.decoder.hidden_size,
                   {config.decoder.init_deviation, config.decoder.padding_token}),
      norm(config.decoder.hidden_size, config.decoder.norm_epsilon) {
  const Rope rope = config.decoder.rope();
  for (int64_t layer = 0; layer < config.decoder.layers; ++layer) layers.emplace_back(config, layer, rope);
  if (config.decoder.tie_embeddings) lm_head.weight = embed_tokens.weight;
  register_modules({{"embed_tokens", embed_tokens}, {"layers", layers}, {"norm", norm}, {"lm_head", lm_head}});
}

DTensor SparseLlama::hidden_states(const DTensor& tokens, const TokenRows& rows) const {
  DTensor x = embed_tokens(flatten(tokens));
  for (const SparseLlamaBlock& layer : layers) x = layer(x, rows);
  return norm(x);
}

// The router has no style. It keeps its whole weight, and each rank routes its own tokens.
ModelPlan SparseLlama::plan(const MeshShape& mesh) const {
  ModelPlan plan = detail::llama_plan(config.decoder, mesh);
  const int64_t sparse_layers = config.sparse_layers();
  if (sparse_layers == config.decoder.layers)
    std::erase_if(plan.tensor_parallel, [](const auto& row) { return row.first.starts_with("layers.*.mlp."); });
  if (sparse_layers > 0) plan.tensor_parallel.emplace_back("layers.*.mlp.experts", ExpertTensorParallel{});
  return plan;
}

}  // namespace weft
