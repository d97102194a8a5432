#include "weft/train/data/token_file.h"

#include <cstring>

#include "weft/runtime/error.h"

namespace weft {
namespace {

template <class Stored>
void decode_as(const TokenFile& source, const std::byte* bytes, int64_t first, std::span<int32_t> tokens,
               int64_t vocab_size) {
  for (int64_t i = 0; i < std::ssize(tokens); ++i) {
    Stored token;
    std::memcpy(&token, bytes + i * sizeof token, sizeof token);
    // A negative token wraps around to a huge one.
    if (static_cast<uint64_t>(token) >= static_cast<uint64_t>(vocab_size)) {
      fail(
          "{}: the token at offset {} (byte {}) is {}, outside the model's vocabulary of {}. Make the file with this "
          "model's tokenizer.",
          source.file.path(), first + i, source.offset + (first + i) * source.type.bytes, +token, vocab_size);
    }
    tokens[i] = static_cast<int32_t>(+token);
  }
}

auto decoder_for(TokenType type) {
  switch (type.bytes) {
    case 1: return type.is_signed ? decode_as<int8_t> : decode_as<uint8_t>;
    case 2: return type.is_signed ? decode_as<int16_t> : decode_as<uint16_t>;
    case 4: return type.is_signed ? decode_as<int32_t> : decode_as<uint32_t>;
    default: return type.is_signed ? decode_as<int64_t> : decode_as<uint64_t>;
  }
}

}  // namespace

void TokenFile::read(int64_t first, std::span<int32_t> tokens, int64_t vocab_size) const {
  const auto decode = decoder_for(type);
  if (rewritten) {
    decode(*this, reinterpret_cast<const std::byte*>(rewritten->data()) + first, first, tokens, vocab_size);
  } else {
    decode(*this, file.window(offset + first * type.bytes, std::ssize(tokens) * type.bytes).data(), first, tokens,
           vocab_size);
  }
}

}  // namespace weft
