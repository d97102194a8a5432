#include "weft/train/data/token_loader.h"

#include <algorithm>
#include <numeric>

#include "weft/dtensor/ops/loss.h"
#include "weft/runtime/error.h"
#include "weft/runtime/words.h"
#include "weft/train/data/permutation.h"

namespace weft {

using namespace detail;

namespace {

MixOrder order_of(const std::vector<WeightedStream>& mix) {
  std::vector<double> weights(mix.size());
  std::ranges::transform(mix, weights.begin(), &WeightedStream::weight);
  return MixOrder(weights);
}

Packing pack(const TokenStream& tokens, int64_t seq, TooLong too_long) {
  Packing packing(tokens.document_groups(), seq, too_long);
  check(packing.rows() > 0 && (packing.too_long() == 0 || too_long != TooLong::refuse),
        "{} of the {} in {} {} fit in a row of {}, and the longest has {}. Give --seq {} or more, "
        "or say what to do with them: --too-long {}.",
        packing.too_long(), counted(tokens.documents(), "document"), tokens.name(),
        packing.too_long() == 1 ? "doesn't" : "don't", counted(seq, "token"), tokens.longest_document(),
        tokens.longest_document() - 1, packing.rows() > 0 ? "split, cut or drop" : "split or cut");
  return packing;
}

}  // namespace

int64_t count_samples(const TokenStream& tokens, int64_t seq, TooLong too_long) {
  if (tokens.has_documents()) return pack(tokens, seq, too_long).rows();
  check(seq > 0, "a sequence needs at least one token, not {}.", seq);
  check(tokens.size() > seq, "{} has {}, and one sequence of {} needs {}; give more data or shorter sequences.",
        tokens.name(), counted(tokens.size(), "token"), seq, seq + 1);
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
  bool has_positions = !options.document_ends.empty();
  for (const WeightedStream& set : mix_) {
    std::optional<Packing>& packing = packings_.emplace_back();
    if (set.tokens.has_documents()) packing = pack(set.tokens, options.seq, options.too_long);
    samples_ += packing ? packing->rows() : count_samples(set.tokens, options.seq);
    has_positions |= packing.has_value();
  }
  positions_.resize(tokens_.size());
  if (!has_positions) return;
  batch_.set("positions", zero_batch(data_mesh, options.batch, options.seq).tokens);
  pieces_.reserve(options.seq);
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
    short_batch_ = batch_.transform([&](const DTensor&) { return zero_batch(data_mesh_, count, seq).tokens; });
  const Batch& batch = is_short ? short_batch_ : batch_;
  const Range rows = batch.tokens.local_range(0);
  tokens_.assign(rows.size() * seq, 0);
  targets_.assign(tokens_.size(), kIgnoredTarget);
  positions_.assign(tokens_.size(), 0);
  tokens_in_batch_ = 0;
  for (int64_t index = 0; index < count; ++index) {
    const size_t set = order_.next();
    const TokenStream& stream = mix_[set].tokens;
    const std::optional<Packing>& packing = packings_[set];
    const int64_t samples = packing ? packing->rows() : (stream.size() - 1) / seq;
    const int64_t number = head_starts_[set] + order_.taken()[set] - 1, epoch = number / samples;
    const int64_t sample =
        options_.shuffle ? shuffled_index(number % samples, samples, options_.seed, epoch) : number % samples;
    if (packing) {
      packing->find(sample, options_.shuffle ? std::optional(options_.seed) : std::nullopt, epoch, pieces_);
      for (const Packing::Piece& piece : pieces_) tokens_in_batch_ += piece.size;
    } else {
      tokens_in_batch_ += seq;
    }

    if (index < rows.begin || index >= rows.end) continue;
    const auto part_of = [&](std::span<int32_t> buffer) { return buffer.subspan((index - rows.begin) * seq, seq); };
    const Row row{part_of(tokens_), part_of(targets_), part_of(positions_)};
    packing ? fill_from_documents(stream, row) : fill_from_stream(stream, sample, row);
  }
  batch.tokens.to_local().set_values(tokens_);
  batch.targets.to_local().set_values(targets_);
  if (const DTensor& positions = batch.find("positions")) positions.to_local().set_values(positions_);
  return batch;
}

void TokenLoader::fill_from_stream(const TokenStream& stream, int64_t sample, const Row& row) {
  const std::vector<int32_t>& ends = options_.document_ends;
  stream.read(options_.seq * sample, sample_);
  int32_t position = 0;
  for (size_t at = 0; at < row.tokens.size(); ++at) {
    // Nothing in one document predicts the start of the next.
    const bool is_last = std::ranges::find(ends, sample_[at]) != ends.end();
    row.tokens[at] = sample_[at];
    row.targets[at] = is_last ? kIgnoredTarget : sample_[at + 1];
    row.positions[at] = position;
    position = is_last ? 0 : position + 1;
  }
}

void TokenLoader::fill_from_documents(const TokenStream& stream, const Row& row) {
  int64_t at = 0;
  for (const auto& [document, offset, size] : pieces_) {
    stream.read_document(document, offset, row.tokens.subspan(at, size), row.targets.subspan(at, size));
    std::iota(row.positions.begin() + at, row.positions.begin() + at + size, 0);
    at += size;
  }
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
