#pragma once

#include <string_view>

namespace weft::detail {

/// What a file with no header of tokens seems to be.
struct FileKind {
  enum class Use {
    text,
    corpus,   ///< weft-tokenize reads it.
    none,     ///< It is known, and nothing in weft reads it.
    unknown,  ///< It may hold bare tokens.
  };

  Use use;
  std::string_view name;    ///< Completes "the file is".
  std::string_view remedy;  ///< For a file that can't be read as it is.
};

/// `head` is the file's first bytes. They decide, and the name counts only where they leave doubt.
FileKind identify_file(std::string_view path, std::string_view head);

/// 8 or 4 if `head` has the zeros that show bare tokens of so many bytes; else 2.
int apparent_token_bytes(std::string_view head);

}  // namespace weft::detail
