#pragma once

// The transformer block of the encoder and encoder-decoder examples, and the plan that spreads a model made of it.

#include <weft/weft.h>

namespace example {

using weft::DTensor;

struct Sizes {
  int64_t vocabulary = 16, positions = 16, heads = 4, head_dim = 8, blocks = 2;

  int64_t width() const { return heads * head_dim; }
};

/// What attention may look at: `seq` rows of `keys` for each sample, of which the first `lengths` are not padding.
struct Context {
  DTensor keys;
  int64_t seq = 0;
  DTensor lengths;
};

struct Attention : weft::Layer<Attention> {
  weft::LayerNorm norm;
  weft::Linear q, k, v, out;

  explicit Attention(int64_t width)
      : norm(width), q(width, width), k(width, width), v(width, width), out(width, width) {
    register_modules({{"norm", norm}, {"q", q}, {"k", k}, {"v", v}, {"out", out}});
  }

  /// Attends to `memory` if there is one, and otherwise to x itself.
  DTensor forward(const DTensor& x, const weft::AttentionSettings& settings, const DTensor& memory = {}) const {
    const DTensor normed = norm(x);
    const auto qkv = memory ? std::vector{q(normed), k(memory), v(memory)} : weft::project(normed, {q, k, v});
    return out(weft::attention(qkv[0], qkv[1], qkv[2], settings), x);
  }
};

/// With `crosses`, it is a decoder's block, which also attends to the encoder's output.
struct Block : weft::Layer<Block> {
  Attention self;
  std::optional<Attention> cross;
  weft::LayerNorm norm;
  weft::Linear up, down;
  int64_t head_dim;

  Block(const Sizes& sizes, bool crosses)
      : self(sizes.width()),
        norm(sizes.width()),
        up(sizes.width(), 4 * sizes.width()),
        down(4 * sizes.width(), sizes.width()),
        head_dim(sizes.head_dim) {
    register_modules({{"self", self}, {"norm", norm}, {"up", up}, {"down", down}});
    if (crosses) register_modules({{"cross", cross.emplace(sizes.width())}});
  }

  DTensor forward(DTensor x, int64_t seq, const Context& source) const {
    const weft::AttentionSettings to_source{
        .seq = seq, .head_dim = head_dim, .causal = false, .key_seq = source.seq, .end_key = source.lengths};
    x = cross ? (*cross)(self(x, weft::AttentionSettings{.seq = seq, .head_dim = head_dim}), to_source, source.keys)
              : self(x, to_source);
    return down(weft::gelu(up(norm(x))), x);
  }
};

/// Applies those of the axes "tp", "cp", "dp" and "pp" that the mesh has, to a model whose Blocks match `blocks`.
inline void parallelize(weft::Module& model, const std::string& blocks, const Sizes& sizes,
                        const weft::DeviceMesh& mesh) {
  if (mesh.has_axis("tp")) {
    weft::parallelize_module(model, mesh["tp"],
                             {{"**.[qkv]", weft::ColwiseParallel{sizes.head_dim}},
                              {"**.out", weft::RowwiseParallel{sizes.head_dim}},
                              {"**.up", weft::ColwiseParallel{}},
                              {"**.down", weft::RowwiseParallel{}}});
  }
  weft::DeviceMesh shards = mesh["dp"];
  if (mesh.has_axis("cp")) {
    weft::parallelize_module(model, mesh["cp"],
                             {{"embed", weft::ContextParallel{}}, {"position", weft::ContextParallel{}}});
    shards = mesh.slice({"dp", "cp"}).flatten("dp_cp");
  }
  for (const auto& [name, module] : model.named_modules()) {
    if (weft::path_matches(blocks, name)) weft::fully_shard(*module, shards);
  }
  weft::fully_shard(model, shards);
  if (mesh.has_axis("pp")) weft::split_stages(model, mesh["pp"], {.blocks = blocks});
}

}  // namespace example
