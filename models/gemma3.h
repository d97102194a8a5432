#pragma once

#include "weft/models/llama.h"

// The text model of Gemma 3, written as for one device. It is a Llama with four norms in a block, GeGLU, scaled
// embeddings, and a second RoPE for the layers that have a window. Its norms multiply by 1 + weight.

namespace weft {

struct Gemma3Config {
  LlamaConfig decoder;  ///< The sizes and the windows. Its RoPE is that of the layers without a window.
  double local_rope_theta = 10000;
  RopeScaling local_rope_scaling;
  double query_scalar = 256;  ///< Attention's scores are divided by its square root.
  Gelu activation = Gelu::tanh;
};

class Gemma3Mlp : public Layer<Gemma3Mlp> {
 public:
  explicit Gemma3Mlp(const Gemma3Config& config);
  DTensor forward(const DTensor& x) const;

  Linear gate_proj, up_proj, down_proj;

 private:
  Gelu activation_;
};

class Gemma3Block : public Layer<Gemma3Block> {
 public:
  Gemma3Block(const Gemma3Config& config, int64_t layer, const Rope& rope);
  DTensor forward(const DTensor& x, const TokenRows& rows) const;

  RmsNorm input_layernorm;
  LlamaAttention self_attn;
  RmsNorm post_attention_layernorm, pre_feedforward_layernorm;
  Gemma3Mlp mlp;
  RmsNorm post_feedforward_layernorm;
};

class Gemma3 : public LanguageModel {
 public:
  explicit Gemma3(const Gemma3Config& config);

  ModelPlan plan(const MeshShape& mesh) const override;

  const Gemma3Config config;
  Embedding embed_tokens;
  ModuleList<Gemma3Block> layers;
  RmsNorm norm;

 private:
  DTensor hidden_states(const DTensor& tokens, const TokenRows& rows) const override;
};

}  // namespace weft
