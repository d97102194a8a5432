#include "model.h"

namespace gpt2 {

using weft::DTensor;

Block::Block(const Config& config) : config(config) {
  register_modules({{"attention_norm", attention_norm}, {"q", q}, {"k", k}, {"v", v}, {"out", out}});
  register_modules({{"mlp_norm", mlp_norm}, {"up", up}, {"down", down}, {"drop", drop}});
}

DTensor Block::forward(const DTensor& x, int64_t seq) const {
  const std::vector<DTensor> qkv = weft::project(attention_norm(x), {q, k, v});
  const DTensor attended = weft::attention(soft_cap(qkv[0]), qkv[1], qkv[2], {.seq = seq, .head_dim = config.head_dim});
  const auto [normed, residual] = mlp_norm(x, drop(out(attended)));
  return residual + drop(down(weft::gelu(up(normed), weft::Gelu::tanh)));
}

Model::Model(const Config& config) : config(config) {
  for (int64_t i = 0; i < config.blocks; ++i) blocks.emplace_back(config);
  head.weight = embed.weight;
  register_modules({{"embed", embed}, {"position", position}, {"drop", drop}, {"blocks", blocks}});
  register_modules({{"norm", norm}, {"head", head}});
}

DTensor Model::forward(const DTensor& tokens) const {
  DTensor x = embed(weft::flatten(tokens));
  x = drop(x + position(weft::flatten(weft::positions(tokens))));
  for (const Block& block : blocks) x = block(x, tokens.shape()[1]);
  return norm(x);
}

weft::Loss Model::loss(const weft::Batch& batch) const {
  return weft::linear_cross_entropy((*this)(batch.tokens), head, batch.targets);
}

void parallelize(Model& model, const weft::DeviceMesh& mesh) {
  const weft::Shard by_token{0};
  weft::parallelize_module(model, mesh["tp"],
                           {{"embed", weft::RowwiseParallel{.output = by_token}},
                            {"position", weft::SequenceParallel{}},
                            {"**.*norm", weft::SequenceParallel{}},
                            {"blocks.*.[qkv]", weft::ColwiseParallel{model.config.head_dim}},
                            {"blocks.*.out", weft::RowwiseParallel{model.config.head_dim, by_token}},
                            {"blocks.*.up", weft::ColwiseParallel{}},
                            {"blocks.*.down", weft::RowwiseParallel{.output = by_token}},
                            {"head", weft::ColwiseParallel{}}});
  for (Block& block : model.blocks) weft::fully_shard(block, mesh["dp"]);
  weft::fully_shard(model, mesh["dp"]);
}

}  // namespace gpt2
