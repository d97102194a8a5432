#pragma once

#include <vector>

#include "weft/train/data/token_file.h"

namespace weft {

struct TokenStreamOptions {
  int64_t vocab_size = INT32_MAX;       ///< Reading a token outside it is an error.
  std::optional<TokenType> headerless;  ///< What a file with no header holds, unless it is text.
  std::string name;                     ///< For messages, where the files' own names would mean nothing to the user.
};

/// The tokens of many files, end to end. A cheap handle, which threads may share. If they are document files, from
/// weft-tokenize, it also knows each token's label and where each document lies.
class TokenStream {
 public:
  TokenStream(const std::vector<std::string>& paths, const TokenStreamOptions& options = {});

  int64_t size() const { return ends_.back(); }
  /// Whether the tokens are the bytes of text. A stream never mixes the two.
  bool is_text() const { return files_.front().is_text; }
  /// The one in the options, or else the first file and how many follow it.
  std::string name() const;

  /// Throws if a file that it reads has changed since the stream was opened.
  void read(int64_t first, std::span<int32_t> tokens) const;

  /// A stream never mixes document files with others.
  bool has_documents() const { return files_.front().documents != nullptr; }
  int64_t documents() const { return document_ends_.back(); }
  /// The tokens of the longest document, or 0 if there are none.
  int64_t longest_document() const;
  /// They describe one table of the documents of all the files.
  const std::vector<detail::DocumentGroup>& document_groups() const { return groups_; }
  /// Reads the inputs of a document in that table, from its token `offset` on, and the target that follows each.
  void read_document(int64_t document, int64_t offset, std::span<int32_t> tokens, std::span<int32_t> targets) const;
  const std::vector<detail::TokenFile>& files() const { return files_; }

  /// A hash that tells data sets apart, whatever their format or place. It reads, and so checks, every token of a
  /// stream of up to four million, and that many spread over a longer one.
  std::string fingerprint() const;

 private:
  void add_documents(const detail::TokenFile& file);

  std::vector<detail::TokenFile> files_;
  std::vector<int64_t> ends_, document_ends_;  ///< Of each file.
  std::vector<detail::DocumentGroup> groups_;
  int64_t vocab_size_;
  std::string name_;
};

}  // namespace weft
