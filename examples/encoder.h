#pragma once

#include "block.h"

namespace example {

/// Classifies padded sequences from their first token's final state, as BERT does.
struct Encoder : weft::Layer<Encoder> {
  weft::Embedding embed, position;
  weft::ModuleList<Block> blocks;
  weft::LayerNorm norm;
  weft::Linear classify;

  Encoder(const Sizes& sizes, int64_t classes)
      : embed(sizes.vocabulary, sizes.width()),
        position(sizes.positions, sizes.width()),
        norm(sizes.width()),
        classify(sizes.width(), classes) {
    for (int64_t i = 0; i < sizes.blocks; ++i) blocks.emplace_back(sizes, /*crosses=*/false);
    register_modules(
        {{"embed", embed}, {"position", position}, {"blocks", blocks}, {"norm", norm}, {"classify", classify}});
  }

  /// From ids [batch, seq] and their lengths [batch] to logits [batch, classes].
  DTensor forward(const DTensor& ids, const DTensor& lengths) const {
    const int64_t samples = ids.shape()[0], seq = ids.shape()[1];
    DTensor x = embed(weft::flatten(ids)) + position(weft::flatten(weft::positions(ids)));
    for (const Block& block : blocks) x = block(x, seq, Context{.seq = seq, .lengths = lengths});
    const DTensor first = weft::slice(weft::reshape(x, {samples, seq, -1}), 1, 0, 1);
    return classify(norm(weft::reshape(first, {samples, -1})));
  }

  weft::Loss loss(const weft::Batch& batch) const {
    const DTensor logits = (*this)(batch["ids"], batch["length"]);
    weft::add_metric("accuracy", weft::argmax(logits, -1) == batch["label"]);
    return weft::cross_entropy(logits, batch["label"]);
  }
};

}  // namespace example
