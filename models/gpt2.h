#pragma once

#include "weft/models/language_model.h"

// GPT-2, written as for one device and without its dropout. Activations are [tokens, features]. The names are those of
// Hugging Face's checkpoints, except that Q, K and V are three layers, so that each can be split by head.

namespace weft {

/// The defaults are those of the smallest published model.
struct Gpt2Config {
  int64_t vocab_size = 50257;
  int64_t positions = 1024;  ///< The longest sequence.
  int64_t hidden_size = 768;
  int64_t intermediate_size = 3072;
  int64_t layers = 12;
  int64_t heads = 12;
  Gelu activation = Gelu::tanh;
  float norm_epsilon = 1e-5F;
  float init_deviation = 0.02F;  ///< Of fresh weights. Layers that add to the residual get it over sqrt(2 * layers).
  bool tie_embeddings = true;
  bool scale_by_head_dim = true;  ///< Attention's scores are divided by sqrt(head_dim).
  bool scale_by_layer = false;    ///< They are divided by the layer's number, counted from 1.

  int64_t head_dim() const { return hidden_size / heads; }
};

class Gpt2Attention : public Layer<Gpt2Attention> {
 public:
  Gpt2Attention(const Gpt2Config& config, int64_t layer);
  DTensor forward(const DTensor& x, const TokenRows& rows) const;

  Linear q_proj, k_proj, v_proj, c_proj;

 private:
  int64_t head_dim_;
  double scale_;
};

class Gpt2Mlp : public Layer<Gpt2Mlp> {
 public:
  explicit Gpt2Mlp(const Gpt2Config& config);
  DTensor forward(const DTensor& x) const { return c_proj(gelu(c_fc(x), activation_)); }

  Linear c_fc, c_proj;

 private:
  Gelu activation_;
};

class Gpt2Block : public Layer<Gpt2Block> {
 public:
  Gpt2Block(const Gpt2Config& config, int64_t layer);
  DTensor forward(const DTensor& x, const TokenRows& rows) const;

  LayerNorm ln_1;
  Gpt2Attention attn;
  LayerNorm ln_2;
  Gpt2Mlp mlp;
};

class Gpt2 : public LanguageModel {
 public:
  explicit Gpt2(const Gpt2Config& config);

  ModelPlan plan(const MeshShape& mesh) const override;

  const Gpt2Config config;
  Embedding wte, wpe;  ///< Of tokens, and of positions.
  ModuleList<Gpt2Block> h;
  LayerNorm ln_f;

 private:
  DTensor hidden_states(const DTensor& tokens, const TokenRows& rows) const override;
};

}  // namespace weft
