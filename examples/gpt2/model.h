#pragma once

#include <weft/weft.h>

// GPT-2: learned positions, LayerNorm, biases, GELU, dropout and a tied head. An op of our own caps its queries.

namespace gpt2 {

weft::DTensor soft_cap(const weft::DTensor& x);

struct Config {
  int64_t vocabulary = 0, positions = 0, heads = 0, head_dim = 0, blocks = 0;
  float dropout = 0;

  int64_t width() const { return heads * head_dim; }
};

struct Block : weft::Layer<Block> {
  explicit Block(const Config& config);
  weft::DTensor forward(const weft::DTensor& x, int64_t seq) const;

  const Config config;
  const int64_t width = config.width();
  weft::LayerNorm attention_norm{width}, mlp_norm{width};
  weft::Linear q{width, width, {.bias = true}}, k{width, width, {.bias = true}}, v{width, width, {.bias = true}};
  weft::Linear out{width, width, {.bias = true}};
  weft::Linear up{width, 4 * width, {.bias = true}}, down{4 * width, width, {.bias = true}};
  weft::Dropout drop{config.dropout};
};

struct Model : weft::Layer<Model> {
  explicit Model(const Config& config);
  /// From tokens [batch, seq] to what the head takes, [batch * seq, width].
  weft::DTensor forward(const weft::DTensor& tokens) const;
  weft::Loss loss(const weft::Batch& batch) const;

  const Config config;
  weft::Embedding embed{config.vocabulary, config.width()}, position{config.positions, config.width()};
  weft::Dropout drop{config.dropout};
  weft::ModuleList<Block> blocks;
  weft::LayerNorm norm{config.width()};
  weft::Linear head{config.width(), config.vocabulary};
};

/// FSDP over the axis "dp", and tensor and sequence parallel over "tp".
void parallelize(Model& model, const weft::DeviceMesh& mesh);

}  // namespace gpt2
