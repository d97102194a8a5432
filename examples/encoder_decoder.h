#pragma once

#include "block.h"

namespace example {

/// One table embeds the source and the target, and is the head too.
struct EncoderDecoder : weft::Layer<EncoderDecoder> {
  weft::Embedding embed, position;
  weft::ModuleList<Block> encoder, decoder;
  weft::LayerNorm encoder_norm, decoder_norm;

  explicit EncoderDecoder(const Sizes& sizes)
      : embed(sizes.vocabulary, sizes.width(), {.deviation = 0.2F}),
        position(sizes.positions, sizes.width(), {.deviation = 0.2F}),
        encoder_norm(sizes.width()),
        decoder_norm(sizes.width()) {
    for (int64_t i = 0; i < sizes.blocks; ++i) {
      encoder.emplace_back(sizes, /*crosses=*/false);
      decoder.emplace_back(sizes, /*crosses=*/true);
    }
    register_modules({{"embed", embed},
                      {"position", position},
                      {"encoder", encoder},
                      {"encoder_norm", encoder_norm},
                      {"decoder", decoder},
                      {"decoder_norm", decoder_norm}});
  }

  DTensor embed_with_positions(const DTensor& ids) const {
    return embed(weft::flatten(ids)) + position(weft::flatten(weft::positions(ids)));
  }

  /// `source` is [batch, source_seq], with `lengths` [batch]; `tokens` is [batch, seq].
  DTensor forward(const DTensor& source, const DTensor& lengths, const DTensor& tokens) const {
    Context context{.seq = source.shape()[1], .lengths = lengths};
    DTensor memory = embed_with_positions(source);
    for (const Block& block : encoder) memory = block(memory, context.seq, context);

    // An auxiliary loss with a count of its own: the mean square of the states that are not padding.
    const DTensor real = weft::reshape(weft::positions(source) < weft::reshape(lengths, {-1, 1}), {-1, 1});
    weft::add_loss("memory_square", {weft::sum(weft::mean(memory * memory, {1}, true) * real), weft::sum(real)}, 0.01F);

    context.keys = encoder_norm(memory);
    DTensor x = embed_with_positions(tokens);
    for (const Block& block : decoder) x = block(x, tokens.shape()[1], context);
    return decoder_norm(x);
  }

  weft::Loss loss(const weft::Batch& batch) const {
    const DTensor x = (*this)(batch["source"], batch["length"], batch.tokens);
    return weft::linear_cross_entropy(x, embed.weight.value(), batch.targets);
  }
};

}  // namespace example
