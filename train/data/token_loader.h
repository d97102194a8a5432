#pragma once

#include <iterator>

#include "weft/train/batch.h"
#include "weft/train/data/mix_order.h"
#include "weft/train/data/packing.h"
#include "weft/train/data/token_stream.h"

namespace weft {

struct TokenLoaderOptions {
  int64_t batch = 8;  ///< Sequences in the global batch.
  int64_t seq = 256;
  bool shuffle = true;
  uint64_t seed = 0;
  TooLong too_long = TooLong::refuse;  ///< For document files.
  /// For other streams: the ids that end a document, such as EOS. With none, attention crosses documents.
  std::vector<int32_t> document_ends;
};

/// How many samples of `seq` tokens, each followed by one more as its last target, `tokens` has. None is an error.
/// Those of documents are the rows that they are packed into.
int64_t count_samples(const TokenStream& tokens, int64_t seq, TooLong too_long = TooLong::refuse);

/// One data set of a mix. Its share of the samples is its part of the total weight.
struct WeightedStream {
  TokenStream tokens;
  double weight = 1;
};

/// Cuts a stream into samples, and deals them out in batches. Sample i is tokens[i * seq] to tokens[(i + 1) * seq].
/// Document files are instead packed into rows, as Packing says, and a sample is a row. If a loader knows where any
/// documents end, its batches have "positions": each token's index in its document. Padding has token 0, position 0 and
/// an ignored target.
///
/// The order of the samples depends on the options alone, never on the mesh, and each epoch has an order of its own.
class TokenLoader {
 public:
  /// Batches are sharded over all of `data_mesh`, such as mesh["dp"]. Each rank reads only its own samples.
  TokenLoader(TokenStream tokens, const DeviceMesh& data_mesh, const TokenLoaderOptions& options = {});
  /// Takes samples from the sets in turn, as MixOrder says. Each set goes through epochs of its own.
  TokenLoader(std::vector<WeightedStream> mix, const DeviceMesh& data_mesh, const TokenLoaderOptions& options = {});

  /// In an epoch. That of a mix has as many as its sets hold together.
  int64_t samples() const { return samples_; }
  /// The samples dealt out so far, over all epochs and ranks: all that a checkpoint needs to keep.
  int64_t position() const { return order_.position(); }
  void seek(int64_t position) { order_.seek(position); }

  /// How many samples each set of the mix has given.
  std::vector<int64_t> taken() const;
  /// Makes each set go on as if it had given so many samples by now. A new mix can so follow on from an old one.
  void set_taken(const std::vector<int64_t>& taken);

  /// A full batch, which runs on into the next epoch if need be. It is the same tensors every time, refilled.
  const Batch& next() { return fill(options_.batch); }
  /// The same, except that the last batch of an epoch has only the samples that are left.
  const Batch& next_in_epoch();

  /// The tokens of the last batch that are not padding, over all ranks.
  int64_t tokens_in_batch() const { return tokens_in_batch_; }

  class Iterator {
   public:
    const Batch& operator*() const { return *batch_; }
    Iterator& operator++();
    bool operator==(std::default_sentinel_t) const { return loader_ == nullptr; }

   private:
    friend class TokenLoader;
    TokenLoader* loader_ = nullptr;
    const Batch* batch_ = nullptr;
    int64_t end_ = 0;
  };

  /// A loop over the loader takes each sample left in the epoch once. Its last batch may be short.
  Iterator begin();
  std::default_sentinel_t end() const { return {}; }

 private:
  /// One row of the buffers.
  struct Row {
    std::span<int32_t> tokens, targets, positions;
  };

  const Batch& fill(int64_t count);
  void fill_from_stream(const TokenStream& stream, int64_t sample, const Row& row);
  /// With `pieces_`.
  void fill_from_documents(const TokenStream& stream, const Row& row);

  std::vector<WeightedStream> mix_;
  detail::MixOrder order_;
  std::vector<int64_t> head_starts_;  ///< What `set_taken` has added to the count of each set.
  TokenLoaderOptions options_;
  std::vector<std::optional<detail::Packing>> packings_;  ///< Of each set that has documents.
  int64_t samples_ = 0, tokens_in_batch_ = 0;
  DeviceMesh data_mesh_;
  Batch batch_;
  Batch short_batch_;  ///< For the end of an epoch.
  std::vector<int32_t> sample_, tokens_, targets_, positions_;
  std::vector<detail::Packing::Piece> pieces_;
};

}  // namespace weft
