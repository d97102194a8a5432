#pragma once

#include "weft/models/language_model.h"
#include "weft/models/llama_config.h"

// Llama and its relatives, written as for one device. Activations are [tokens, features], and the names are those of
// Hugging Face's checkpoints.

namespace weft {

/// What a family that borrows Llama's attention may change.
struct LlamaAttentionOptions {
  double scale = 0;       ///< As in AttentionSettings.
  float norm_offset = 0;  ///< That of the norms of Q and K, as in RmsNorm.
};

class LlamaAttention : public Layer<LlamaAttention> {
 public:
  LlamaAttention(const LlamaConfig& config, int64_t layer, Rope rope, const LlamaAttentionOptions& options = {});
  DTensor forward(const DTensor& x, const TokenRows& rows) const;

  Linear q_proj, k_proj, v_proj, o_proj;
  std::optional<RmsNorm> q_norm, k_norm;

 private:
  Rope rope_;
  int64_t window_;
  double scale_;
};

class LlamaMlp : public Layer<LlamaMlp> {
 public:
  explicit LlamaMlp(const LlamaConfig& config);
  /// Adds `residual` to the result, unless it is null.
  DTensor forward(const DTensor& x, const DTensor& residual = {}) const;
  /// residual + (*this)(x). The last GEMM does the addition, unless a hook expects the MLP's own output.
  DTensor added_to(const DTensor& residual, const OpArgument& x) const {
    return has_hooks() ? residual + (*this)(x) : (*this)(x, residual);
  }

  Linear gate_proj, up_proj, down_proj;
};

class LlamaBlock : public Layer<LlamaBlock> {
 public:
  LlamaBlock(const LlamaConfig& config, int64_t layer, const Rope& rope);
  DTensor forward(const DTensor& x, const TokenRows& rows) const;

  RmsNorm input_layernorm;
  LlamaAttention self_attn;
  RmsNorm post_attention_layernorm;
  LlamaMlp mlp;
};

class Llama : public LanguageModel {
 public:
  explicit Llama(const LlamaConfig& config);

  ModelPlan plan(const MeshShape& mesh) const override;

  const LlamaConfig config;
  Embedding embed_tokens;
  ModuleList<LlamaBlock> layers;
  RmsNorm norm;

 private:
  DTensor hidden_states(const DTensor& tokens, const TokenRows& rows) const override;
};

}  // namespace weft
