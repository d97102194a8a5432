#include "weft/train/data/token_loader.h"

#include <algorithm>

#include "weft/dtensor/ops/loss.h"
#include "weft/runtime/error.h"
#include "weft/train/data/permutation.h"

namespace weft {

int64_t count_samples(const TokenStream& tokens, int64_t seq) {
  check(seq > 0, "a sequence needs at least one token, not {}.", seq);
  check(tokens.size() > seq, "{} has {} tokens, and one sequence of {} needs {}; give more data or shorter sequences.",
        tokens.name(), tokens.size(), seq, seq + 1);
  return (tokens.size() - 1) / seq;
}

TokenLoader::TokenLoader(TokenStream tokens, const DeviceMesh& data_mesh, const TokenLoaderOptions& options)
    : stream_(std::move(tokens)),
      options_(options),
      samples_(count_samples(stream_, options.seq)),
      batch_(zero_batch(data_mesh, options.batch, options.seq)),
      rows_(batch_.tokens.local_range(0)),
      sample_(options.seq + 1),
      tokens_(rows_.size() * options.seq),
      targets_(tokens_.size()) {}

void TokenLoader::seek(int64_t position) {
  check(position >= 0, "TokenLoader: a position can't be negative, but is {}.", position);
  position_ = position;
}

const Batch& TokenLoader::fill(int64_t count) {
  const int64_t seq = options_.seq;
  std::ranges::fill(tokens_, 0);
  std::ranges::fill(targets_, kIgnoredTarget);
  for (int64_t row = rows_.begin; row < std::min(rows_.end, count); ++row) {
    const int64_t epoch = (position_ + row) / samples_, index = (position_ + row) % samples_;
    stream_.read(seq * (options_.shuffle ? shuffled_index(index, samples_, options_.seed, epoch) : index), sample_);
    std::copy_n(sample_.begin(), seq, tokens_.begin() + (row - rows_.begin) * seq);
    std::copy_n(sample_.begin() + 1, seq, targets_.begin() + (row - rows_.begin) * seq);
  }
  batch_.tokens.to_local().set_values(tokens_);
  batch_.targets.to_local().set_values(targets_);
  position_ += count;
  return batch_;
}

TokenLoader::Iterator TokenLoader::begin() {
  Iterator iterator;
  iterator.loader_ = this;
  iterator.end_ = round_up(position_ + 1, samples_);
  return ++iterator;
}

TokenLoader::Iterator& TokenLoader::Iterator::operator++() {
  if (const int64_t left = end_ - loader_->position_; left > 0) {
    loader_->fill(std::min(left, loader_->options_.batch));
  } else {
    loader_ = nullptr;
  }
  return *this;
}

}  // namespace weft
