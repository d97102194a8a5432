#include "weft/train/data/token_loader.h"

#include <algorithm>

#include "weft/runtime/error.h"
#include "weft/train/data/permutation.h"

namespace weft {

using namespace detail;

namespace {

MixOrder order_of(const std::vector<WeightedStream>& mix) {
  std::vector<double> weights(mix.size());
  std::ranges::transform(mix, weights.begin(), &WeightedStream::weight);
  return MixOrder(weights);
}

}  // namespace

int64_t count_samples(const TokenStream& tokens, int64_t seq) {
  check(seq > 0, "a sequence needs at least one token, not {}.", seq);
  check(tokens.size() > seq, "{} has {} tokens, and one sequence of {} needs {}; give more data or shorter sequences.",
        tokens.name(), tokens.size(), seq, seq + 1);
  return (tokens.size() - 1) / seq;
}

TokenLoader::TokenLoader(TokenStream tokens, const DeviceMesh& data_mesh, const TokenLoaderOptions& options)
    : TokenLoader(std::vector<WeightedStream>{{std::move(tokens)}}, data_mesh, options) {}

TokenLoader::TokenLoader(std::vector<WeightedStream> mix, const DeviceMesh& data_mesh,
                         const TokenLoaderOptions& options)
    : mix_(std::move(mix)),
      order_(order_of(mix_)),
      head_starts_(mix_.size()),
      options_(options),
      data_mesh_(data_mesh),
      batch_(zero_batch(data_mesh, options.batch, options.seq)),
      sample_(options.seq + 1),
      tokens_(batch_.tokens.to_local().size()),
      targets_(tokens_.size()) {
  for (const WeightedStream& set : mix_) samples_ += count_samples(set.tokens, options.seq);
}

std::vector<int64_t> TokenLoader::taken() const {
  std::vector<int64_t> counts(mix_.size());
  std::ranges::transform(order_.taken(), head_starts_, counts.begin(), std::plus{});
  return counts;
}

void TokenLoader::set_taken(const std::vector<int64_t>& taken) {
  check(taken.size() == mix_.size() && std::ranges::min(taken) >= 0,
        "TokenLoader: set_taken needs a count, not negative, for each of the {} data sets.", mix_.size());
  std::ranges::transform(taken, order_.taken(), head_starts_.begin(), std::minus{});
}

const Batch& TokenLoader::next_in_epoch() { return fill(std::min(options_.batch, samples_ - position() % samples_)); }

const Batch& TokenLoader::fill(int64_t count) {
  const int64_t seq = options_.seq;
  const bool is_short = count < options_.batch;
  if (is_short && (!short_batch_.tokens || short_batch_.samples() != count))
    short_batch_ = zero_batch(data_mesh_, count, seq);
  const Batch& batch = is_short ? short_batch_ : batch_;
  const Range rows = batch.tokens.local_range(0);
  tokens_.resize(rows.size() * seq);
  targets_.resize(tokens_.size());
  for (int64_t row = 0; row < count; ++row) {
    const size_t set = order_.next();
    if (row < rows.begin || row >= rows.end) continue;
    const TokenStream& stream = mix_[set].tokens;
    const int64_t samples = (stream.size() - 1) / seq, number = head_starts_[set] + order_.taken()[set] - 1;
    const int64_t epoch = number / samples, index = number % samples;
    stream.read(seq * (options_.shuffle ? shuffled_index(index, samples, options_.seed, epoch) : index), sample_);
    std::copy_n(sample_.begin(), seq, tokens_.begin() + (row - rows.begin) * seq);
    std::copy_n(sample_.begin() + 1, seq, targets_.begin() + (row - rows.begin) * seq);
  }
  batch.tokens.to_local().set_values(tokens_);
  batch.targets.to_local().set_values(targets_);
  return batch;
}

TokenLoader::Iterator TokenLoader::begin() {
  Iterator iterator;
  iterator.loader_ = this;
  iterator.end_ = round_up(position() + 1, samples_);
  return ++iterator;
}

TokenLoader::Iterator& TokenLoader::Iterator::operator++() {
  if (loader_->position() < end_) {
    batch_ = &loader_->next_in_epoch();
  } else {
    loader_ = nullptr;
  }
  return *this;
}

}  // namespace weft
