#include "weft/train/data/document_file.h"

#include <array>
#include <cstring>

#include "weft/dtensor/ops/loss.h"
#include "weft/runtime/error.h"
#include "weft/train/io/json.h"

namespace weft::detail {

DocumentFile::DocumentFile(MappedFile file) : file_(std::move(file)) {
  constexpr int64_t kMostNotesBytes = 64 << 20;
  const auto [version, tokens, documents, groups, notes_bytes] = file_.number_at<std::array<int64_t, 5>>(kMagic.size());
  check(version == 1, "{} is a document file of version {}, and this weft reads version 1; upgrade it.", file_.path(),
        version);
  const auto check_sound = [&](bool holds) {
    check(holds,
          "{} is damaged or cut short: its {} bytes don't hold the documents that it lists. Copy or make it again.",
          file_.path(), file_.size());
  };
  const auto is_count = [&](int64_t count) { return count > 0 && count < file_.size(); };
  check_sound(is_count(tokens) && is_count(documents) && is_count(groups) && is_count(notes_bytes));
  const int64_t groups_offset = kHeaderBytes + 8 * (tokens + documents), notes_offset = groups_offset + 16 * groups;
  check_sound(notes_offset + notes_bytes == file_.size() && notes_bytes <= kMostNotesBytes);
  tokens_ = tokens;

  const MappedFile::Window stored = file_.window(groups_offset, 16 * groups);
  int64_t documents_listed = 0, tokens_listed = 0;
  for (int64_t index = 0; index < groups; ++index) {
    std::array<int64_t, 2> pair{};
    std::memcpy(pair.data(), stored.data() + index * sizeof pair, sizeof pair);
    const auto [length, count] = pair;
    check_sound(length >= 2 && count >= 1 && count <= (tokens - tokens_listed) / length);
    groups_.push_back({length, count, documents_listed});
    documents_listed += count;
    tokens_listed += length * count;
  }
  check_sound(documents_listed == documents && tokens_listed == tokens);

  notes_ = file_.window(notes_offset, notes_bytes).text();
  const JsonField notes = JsonField::parse(notes_, "the notes of " + file_.path());
  digest_ = notes["digest"].string();
  largest_id_ = notes["largest"].integer(0, INT32_MAX);
  record_with_largest_ = notes["largest_record"].integer(0, INT64_MAX);
}

void DocumentFile::check_fits(int64_t vocab_size, const std::string& name) const {
  check(largest_id_ < vocab_size,
        "{}: record {} has the id {}, outside the model's vocabulary of {}. Make the ids with this model's tokenizer.",
        name, record_with_largest_, largest_id_, vocab_size);
}

int64_t DocumentFile::start_of(int64_t document, int64_t length) const {
  const auto start = file_.number_at<int64_t>(kHeaderBytes + 8 * (tokens_ + document));
  if (start < 0 || start > tokens_ - length)
    fail("{} is damaged: a document starts at token {} of {}. Copy or make it again.", file_.path(), start, tokens_);
  return start;
}

void DocumentFile::read_labels(int64_t first, std::span<int32_t> labels, int64_t vocab_size) const {
  const MappedFile::Window stored = file_.window(kHeaderBytes + 4 * (tokens_ + first), 4 * std::ssize(labels));
  std::memcpy(labels.data(), stored.data(), labels.size_bytes());
  for (int32_t& label : labels) {
    if (label >= vocab_size) {
      fail("{} is damaged: it has the label {}, outside the vocabulary of {}. Copy or make it again.", file_.path(),
           label, vocab_size);
    }
    if (label < 0) label = kIgnoredTarget;
  }
}

}  // namespace weft::detail
