#pragma once

#include <vector>

#include "weft/train/data/token_file.h"

namespace weft {

struct TokenStreamOptions {
  int64_t vocab_size = INT32_MAX;       ///< Reading a token outside it is an error.
  std::optional<TokenType> headerless;  ///< What a file with no header holds, unless it is text.
  std::string name;                     ///< For messages, where the files' own names would mean nothing to the user.
};

/// The tokens of many files, end to end. A cheap handle, which threads may share.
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

  /// A hash that tells data sets apart, whatever their format or place. It reads, and so checks, every token of a
  /// stream of up to four million, and that many spread over a longer one.
  std::string fingerprint() const;

 private:
  std::vector<detail::TokenFile> files_;
  std::vector<int64_t> ends_;
  int64_t vocab_size_;
  std::string name_;
};

}  // namespace weft
