#pragma once

#include "weft/models/llama.h"
#include "weft/nn/experts.h"

// Qwen3-MoE and Mixtral, written as for one device. Each is a Llama in which some or all of the MLPs are mixtures of
// experts.

namespace weft {

struct SparseLlamaConfig {
  bool is_sparse(int64_t layer) const { return std::ranges::count(dense_layers, layer) == 0; }
  int64_t sparse_layers() const;

  LlamaConfig decoder;  ///< Its `intermediate_size` is that of the dense layers.
  int64_t experts = 0;
  int64_t top_k = 0;  ///< How many experts each token goes to.
  int64_t expert_width = 0;
  bool normalize = true;              ///< Whether the weights of a token's experts are scaled to add up to 1.
  float balance_weight = 0.001F;      ///< Of the balancing loss.
  std::vector<int64_t> dense_layers;  ///< Those that have a plain MLP.
};

class SparseLlamaBlock : public Layer<SparseLlamaBlock> {
 public:
  SparseLlamaBlock(const SparseLlamaConfig& config, int64_t layer, const Rope& rope);
  DTensor forward(const DTensor& x, const TokenRows& rows) const;

  RmsNorm input_layernorm;
  LlamaAttention self_attn;
  RmsNorm post_attention_layernorm;
  /// A block has one of these two, under the name "mlp".
  std::optional<LlamaMlp> dense;
  std::optional<MixtureOfExperts> sparse;
};

class SparseLlama : public LanguageModel {
 public:
  explicit SparseLlama(const SparseLlamaConfig& config);

  ModelPlan plan(const MeshShape& mesh) const override;

  const SparseLlamaConfig config;
  Embedding embed_tokens;
  ModuleList<SparseLlamaBlock> layers;
  RmsNorm norm;

 private:
  DTensor hidden_states(const DTensor& tokens, const TokenRows& rows) const override;
};

}  // namespace weft
