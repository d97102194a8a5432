#pragma once

#include <span>
#include <string>
#include <vector>

#include "weft/train/io/file.h"

namespace weft::detail {

/// The documents of one length, which are neighbours in a table of documents.
struct DocumentGroup {
  int64_t length = 0;  ///< In tokens.
  int64_t count = 0;
  int64_t first = 0;  ///< Its place in the table.
};

/// The file that weft-tokenize makes of conversations and other examples. It stays on disk, but for a few numbers for
/// each length of document. In version 1, these parts follow each other, all little-endian:
///
///     header   1,024 bytes: "WEFTDOCS", then as int64 the version and the counts of tokens, documents, groups and
///              bytes of notes. From byte 256 it may have a shard's record of the tokenizer.
///     tokens   int32, one document after another
///     labels   int32, one for each token, to be predicted from the tokens before it. A negative one is no label.
///     table    int64: each document's first token. Shorter documents come first.
///     groups   int64 pairs: each length in the table, and how many documents have it
///     notes    JSON, whose keys docs/data.md lists
class DocumentFile {
 public:
  static constexpr std::string_view kMagic = "WEFTDOCS";
  static constexpr int64_t kHeaderBytes = 1024;

  explicit DocumentFile(MappedFile file);

  int64_t tokens() const { return tokens_; }
  const std::vector<DocumentGroup>& groups() const { return groups_; }
  const std::string& notes() const { return notes_; }
  /// A hash of all the tokens, labels and lengths, taken when the file was made.
  const std::string& digest() const { return digest_; }

  /// Throws if the notes say that the file has an id outside the vocabulary. `name` is what the error calls the data.
  void check_fits(int64_t vocab_size, const std::string& name) const;
  /// Where the document at this place in the table starts.
  int64_t start_of(int64_t document, int64_t length) const;
  /// Fills `labels`, starting at token `first`, with kIgnoredTarget where there is none.
  void read_labels(int64_t first, std::span<int32_t> labels, int64_t vocab_size) const;

 private:
  MappedFile file_;
  int64_t tokens_ = 0;
  std::vector<DocumentGroup> groups_;
  std::string notes_, digest_;
  int64_t largest_id_ = 0, record_with_largest_ = 0;
};

}  // namespace weft::detail
