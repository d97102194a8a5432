#include "weft/train/data/token_stream.h"

#include <algorithm>
#include <set>

#include "weft/runtime/dtype.h"
#include "weft/runtime/error.h"
#include "weft/train/io/checksum.h"

namespace weft {

using namespace detail;

TokenStream::TokenStream(const std::vector<std::string>& paths, const TokenStreamOptions& options)
    : vocab_size_(options.vocab_size), name_(options.name) {
  check(!paths.empty(), "a token stream needs at least one file.");
  const std::set<std::string_view> named(paths.begin(), paths.end());
  for (const std::string& path : paths) {
    TokenFile file = open_token_file(path, options.headerless);
    // A wildcard over a Megatron data set names it twice, as .bin and as .idx.
    if (path.ends_with(".idx") && named.contains(file.file.path())) continue;
    ends_.push_back((ends_.empty() ? 0 : ends_.back()) + file.size);
    files_.push_back(std::move(file));
    if (files_.back().is_text != is_text()) {
      fail("{} is text and {} holds tokens; give files of one kind.", is_text() ? paths[0] : path,
           is_text() ? path : paths[0]);
    }
    add_documents(files_.back());
  }
}

void TokenStream::add_documents(const TokenFile& file) {
  const int64_t earlier = document_ends_.empty() ? 0 : documents();
  document_ends_.push_back(earlier);
  check((file.documents != nullptr) == has_documents(),
        "one of {} and {} holds documents with labels, and the other a stream of tokens. To train on both, mix them "
        "with weights: --data chats.bin:0.7 text.bin:0.3.",
        files_.front().file.path(), file.file.path());
  if (!file.documents) return;
  file.documents->check_fits(vocab_size_, name_.empty() ? file.file.path() : name_);
  for (const DocumentGroup& group : file.documents->groups()) {
    groups_.push_back({group.length, group.count, earlier + group.first});
    document_ends_.back() += group.count;
  }
}

int64_t TokenStream::longest_document() const {
  return groups_.empty() ? 0 : std::ranges::max(groups_, {}, &DocumentGroup::length).length;
}

void TokenStream::read_document(int64_t document, int64_t offset, std::span<int32_t> tokens,
                                std::span<int32_t> targets) const {
  const auto index = std::ranges::upper_bound(document_ends_, document) - document_ends_.begin();
  const TokenFile& file = files_.at(index);
  const int64_t place = document - (index > 0 ? document_ends_[index - 1] : 0);
  const int64_t first = file.documents->start_of(place, offset + std::ssize(tokens) + 1) + offset;
  file.read(first, tokens, vocab_size_);
  file.documents->read_labels(first + 1, targets, vocab_size_);
  file.file.check_unchanged();
}

std::string TokenStream::name() const {
  if (!name_.empty()) return name_;
  const std::string& first = files_.front().file.path();
  return files_.size() == 1 ? first : fmt::format("{} and {} more", first, files_.size() - 1);
}

void TokenStream::read(int64_t first, std::span<int32_t> tokens) const {
  if (first < 0 || std::ssize(tokens) > size() - first) {
    fail("{} tokens from offset {} lie outside the {} of {}.", tokens.size(), first, size(), name());
  }
  for (auto index = std::ranges::upper_bound(ends_, first) - ends_.begin(); !tokens.empty(); ++index) {
    const int64_t left = ends_[index] - first, count = std::min(left, std::ssize(tokens));
    files_[index].read(files_[index].size - left, tokens.first(count), vocab_size_);
    files_[index].file.check_unchanged();
    first += count;
    tokens = tokens.subspan(count);
  }
}

std::string TokenStream::fingerprint() const {
  constexpr int64_t kBlock = 1 << 14, kMostBlocks = 256;
  const int64_t blocks = std::min(ceil_div(size(), kBlock), kMostBlocks);
  Checksum checksum;
  checksum.add(std::to_string(size()));
  std::vector<int32_t> tokens(std::min(kBlock, size()));
  for (int64_t block = 0; block < blocks; ++block) {
    read(block * (size() - std::ssize(tokens)) / std::max<int64_t>(blocks - 1, 1), tokens);
    checksum.add(std::as_bytes(std::span(tokens)));
  }
  for (const TokenFile& file : files_) {
    if (file.documents) checksum.add(file.documents->digest());
  }
  return checksum.hex();
}

}  // namespace weft
