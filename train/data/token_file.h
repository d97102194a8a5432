#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>

#include "weft/train/io/file.h"

namespace weft {

/// How one token is stored: a little-endian integer of 1, 2, 4 or 8 bytes.
struct TokenType {
  int bytes = 2;
  bool is_signed = false;
};

/// The tokens of one file, on disk until they are read.
struct TokenFile {
  MappedFile file;
  int64_t offset = 0;  ///< In bytes, of the first token.
  int64_t size = 0;    ///< In tokens.
  TokenType type;
  bool is_text = false;                          ///< Each byte is a token.
  std::shared_ptr<const std::string> rewritten;  ///< Read in place of the file: text whose CRLFs have become LFs.

  /// Fills `tokens`, starting at token `first`. One outside the vocabulary is an error that says where it is.
  void read(int64_t first, std::span<int32_t> tokens, int64_t vocab_size) const;
};

/// Recognises an llm.c shard, a NumPy array, a Megatron data set (by its .bin, its .idx or their common prefix) and
/// text. A file with no header holds `headerless` tokens where that is given; otherwise it must be text.
TokenFile open_token_file(const std::string& path, std::optional<TokenType> headerless = {});

}  // namespace weft
