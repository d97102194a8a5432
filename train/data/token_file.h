#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "weft/train/data/document_file.h"

namespace weft {

/// How one token is stored: a little-endian integer of 1, 2, 4 or 8 bytes.
struct TokenType {
  int bytes = 2;
  bool is_signed = false;
};

namespace detail {

/// The tokens of one file, on disk until they are read.
struct TokenFile {
  MappedFile file;
  int64_t offset = 0;  ///< In bytes, of the first token.
  int64_t size = 0;    ///< In tokens.
  TokenType type;
  bool is_text = false;  ///< The tokens are the bytes of text.
  /// Only for text with Windows line ends, whose carriage returns are no tokens: how many tokens precede each block.
  std::shared_ptr<const std::vector<int64_t>> block_starts;
  /// JSON that says which tokenizer made the file, if weft-tokenize did. docs/data.md lists its keys.
  std::string record;
  /// Only for a document file: its labels, and where its documents lie.
  std::shared_ptr<const DocumentFile> documents;

  static constexpr int64_t kBlockBytes = 16 << 10;

  /// Fills `tokens`, starting at token `first`. One outside the vocabulary is an error that says where it is.
  void read(int64_t first, std::span<int32_t> tokens, int64_t vocab_size) const;
};

enum class DataKind {
  tokens,
  text,    ///< Plain text, which can be read as bytes where it lies.
  corpus,  ///< Text that only weft-tokenize can get at: in records, compressed, or in a folder.
};

/// Throws, saying what the file seems to be, if it is none of these or can't hold the `headerless` tokens.
DataKind data_kind(const std::string& path, std::optional<TokenType> headerless = {});

/// Recognises an llm.c shard, a document file, a NumPy array, a Megatron data set (by its .bin, its .idx or their
/// common prefix) and text. A file with no header holds `headerless` tokens where that is given; otherwise it must be
/// text.
TokenFile open_token_file(const std::string& path, std::optional<TokenType> headerless = {});

}  // namespace detail

}  // namespace weft
