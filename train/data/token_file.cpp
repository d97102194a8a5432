#include "weft/train/data/token_file.h"

#include <algorithm>
#include <cstring>

#include "weft/runtime/error.h"

namespace weft {

using namespace detail;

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
          "model's tokenizer{}.",
          source.file.path(), first + i, source.offset + (first + i) * source.type.bytes, +token, vocab_size,
          source.offset == 0 && !source.is_text ? ", or check the width of its tokens" : "");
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

/// Bytes `first` to `first + count` of the text as it is with plain line ends.
std::string without_carriage_returns(const TokenFile& text, int64_t first, int64_t count) {
  const std::vector<int64_t>& starts = *text.block_starts;
  const int64_t block = std::ranges::upper_bound(starts, first) - starts.begin() - 1;
  const int64_t begin = text.offset + block * TokenFile::kBlockBytes, skipped = first - starts[block];
  // At most every other byte is dropped.
  const MappedFile::Window window =
      text.file.window(begin, std::min(2 * (skipped + count) + 1, text.file.size() - begin));
  std::string_view rest = window.text();
  std::string plain;
  for (size_t end = 0; (end = rest.find("\r\n")) != std::string_view::npos; rest.remove_prefix(end + 1)) {
    plain += rest.substr(0, end);
  }
  plain += rest;
  check(std::ssize(plain) >= skipped + count, "{} was changed while in use.", text.file.path());
  return plain.substr(skipped, count);
}

}  // namespace

void TokenFile::read(int64_t first, std::span<int32_t> tokens, int64_t vocab_size) const {
  const auto decode = decoder_for(type);
  if (block_starts) {
    const std::string plain = without_carriage_returns(*this, first, std::ssize(tokens));
    decode(*this, reinterpret_cast<const std::byte*>(plain.data()), first, tokens, vocab_size);
  } else {
    decode(*this, file.window(offset + first * type.bytes, std::ssize(tokens) * type.bytes).data(), first, tokens,
           vocab_size);
  }
}

}  // namespace weft
