#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>

#include "weft/runtime/error.h"
#include "weft/train/data/file_kind.h"
#include "weft/train/data/token_file.h"
#include "weft/train/io/json.h"

namespace weft::detail {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view kNumpyMagic = "\x93NUMPY";
constexpr std::string_view kMegatronMagic = "MMIDIDX\0\0"sv;
constexpr int32_t kShardMagic16 = 20240520, kShardMagic32 = 20240801;
constexpr int64_t kHeadBytes = 64 << 10;

/// `count` tokens that take up all of `file` from `offset` on.
TokenFile tokens_filling(const MappedFile& file, int64_t offset, int64_t count, TokenType type) {
  const int64_t bytes = file.size() - offset;
  check(bytes >= 0 && bytes % type.bytes == 0 && bytes / type.bytes == count,
        "{} should hold {} tokens of {} bytes after {} bytes of header, but it has {} bytes in all. Copy or make it "
        "again.",
        file.path(), count, type.bytes, offset, file.size());
  return {file, offset, count, type};
}

/// What weft-tokenize writes from byte 256 of a shard's header: "WEFT", a version and JSON, padded with zeros.
std::string tokenizer_record(const MappedFile& shard) {
  const std::string stored = shard.head(1024).substr(256);
  if (!stored.starts_with("WEFT")) return {};
  const auto version = shard.number_at<int32_t>(260);
  check(version == 1, "{} records its tokenizer in version {}, and this weft reads version 1; upgrade it.",
        shard.path(), version);
  return stored.substr(8, stored.find('\0', 8) - 8);
}

TokenFile with_record(TokenFile tokens) {
  tokens.record = tokenizer_record(tokens.file);
  tokens.is_text =
      !tokens.record.empty() && JsonField::parse(tokens.record, "the header of " + tokens.file.path())["bytes"];
  return tokens;
}

/// 256 int32s, of which the first are the magic, the version and the count.
TokenFile open_llm_c_shard(const MappedFile& file) {
  const auto [magic, version, count] = file.number_at<std::array<int32_t, 3>>(0);
  const bool wide = magic == kShardMagic32;
  check(version == (wide ? 7 : 1), "{} is an llm.c shard of version {}, and weft reads version {}.", file.path(),
        version, wide ? 7 : 1);
  return with_record(tokens_filling(file, 1024, count, {wide ? 4 : 2}));
}

TokenFile open_documents(const MappedFile& file) {
  const auto documents = std::make_shared<const DocumentFile>(file);
  TokenFile tokens{file, DocumentFile::kHeaderBytes, documents->tokens(), {4, /*is_signed=*/true}};
  tokens.documents = documents;
  return with_record(std::move(tokens));
}

/// What follows `key` in a NumPy header, which is a Python dict, between the next `open` and `close`.
std::string_view numpy_field(std::string_view header, std::string_view key, char open, char close) {
  const size_t found = header.find(key);
  const size_t begin = found == std::string_view::npos ? found : header.find(open, found + key.size());
  if (begin == std::string_view::npos) return {};
  return header.substr(begin + 1, header.find(close, begin + 1) - begin - 1);
}

TokenFile open_numpy(const MappedFile& file) {
  const bool first_version = file.number_at<uint8_t>(6) == 1;
  const int64_t start = first_version ? 10 : 12;
  const int64_t length = first_version ? file.number_at<uint16_t>(8) : file.number_at<uint32_t>(8);
  check(length <= UINT16_MAX, "{} is damaged: its header claims {} bytes.", file.path(), length);
  const std::string header(file.window(start, length).text());

  const std::string_view type = numpy_field(header, "'descr'", '\'', '\'');
  check(type.size() == 3 && (type[0] == '<' || type[0] == '|') && (type[1] == 'u' || type[1] == 'i') &&
            "1248"sv.find(type[2]) != std::string_view::npos,
        "{} holds values of type '{:.20}', but tokens are little-endian integers; save it with .astype('<u4').",
        file.path(), type);

  const std::string_view shape = numpy_field(header, "'shape'", '(', ')');
  int64_t count = 1;
  int dimensions = 0;
  for (size_t at = 0; (at = shape.find_first_not_of(", ", at)) != std::string_view::npos; ++dimensions) {
    int64_t extent = 0;
    const auto [end, error] = std::from_chars(shape.data() + at, shape.data() + shape.size(), extent);
    check(error == std::errc{} && !__builtin_mul_overflow(count, extent, &count),
          "{} is damaged: no array has the shape ({:.60}).", file.path(), shape);
    at = end - shape.data();
  }
  check(dimensions < 2 || numpy_field(header, "'fortran_order'", ':', ',').ends_with("False"),
        "{} is in Fortran order; save it with numpy.ascontiguousarray.", file.path());
  return tokens_filling(file, start + length, count, {type[2] - '0', type[1] == 'i'});
}

/// Only the ends of the index's tables are read, so that opening takes the same time at any size.
TokenFile open_megatron(const std::string& prefix) {
  constexpr int64_t kTables = 34;
  constexpr TokenType kTypes[] = {{0}, {1}, {1, true}, {2, true}, {4, true}, {8, true}, {0}, {0}, {2}};
  const MappedFile index(prefix + ".idx");
  check(index.head(9) == kMegatronMagic && index.number_at<uint64_t>(9) == 1,
        "{} is not a Megatron index of version 1.", index.path());
  const auto code = index.number_at<uint8_t>(17);
  check(code < std::size(kTypes) && kTypes[code].bytes > 0, "{} gives the type code {}, but tokens are integers.",
        index.path(), +code);
  const TokenType type = kTypes[code];

  const auto [sequences, boundaries] = index.number_at<std::array<int64_t, 2>>(18);
  check(sequences >= 1 && sequences <= index.size() && boundaries >= 1 && boundaries <= index.size() &&
            kTables + 12 * sequences + 8 * boundaries <= index.size(),
        "{} is damaged: {} bytes don't hold {} sequences and {} document boundaries. Copy or make it again.",
        index.path(), index.size(), sequences, boundaries);
  const int64_t offsets = kTables + 4 * sequences, documents = offsets + 8 * sequences;
  const auto first_document = index.number_at<int64_t>(documents);
  const auto last_document = index.number_at<int64_t>(documents + 8 * (boundaries - 1));
  // Old releases of GPT-NeoX merged data sets into a table that ends early. A stream has no use for it.
  check(first_document == 0 && last_document >= 0 && last_document <= sequences,
        "{} is damaged: it has {} sequences, but its document table runs from {} to {}. Make it again.", index.path(),
        sequences, first_document, last_document);

  const auto last_offset = index.number_at<int64_t>(documents - 8);
  const auto last_length = index.number_at<int32_t>(offsets - 4);
  check(index.number_at<int64_t>(offsets) == 0 && last_offset >= 0 && last_offset < INT64_MAX / 2 && last_length >= 0,
        "{} is damaged: its sequences don't lie end to end from byte 0. Make it again.", index.path());
  return tokens_filling(MappedFile(prefix + ".bin"), 0, last_offset / type.bytes + last_length, type);
}

/// The bytes of the text, the same whether or not an editor has added a byte-order mark and Windows line ends.
TokenFile open_text(const MappedFile& file) {
  constexpr int64_t kPart = 1 << 20, kAlwaysSearched = int64_t{1} << 30;
  const int64_t offset = file.head(3) == "\xEF\xBB\xBF" ? 3 : 0;
  TokenFile text{file, offset, file.size() - offset, {1}, /*is_text=*/true};
  // A huge file whose first lines have plain ends opens at once.
  if (file.size() > kAlwaysSearched && file.head(kPart).find("\r\n") == std::string::npos) return text;

  std::vector<int64_t> starts;
  int64_t dropped = 0;
  for (int64_t part = offset; part < file.size(); part += kPart) {
    const MappedFile::Window window = file.window(part, std::min(kPart + 1, file.size() - part));
    for (int64_t begin = 0; begin < std::min(kPart, file.size() - part); begin += TokenFile::kBlockBytes) {
      starts.push_back(part + begin - offset - dropped);
      const std::string_view block = window.text().substr(begin, TokenFile::kBlockBytes + 1);
      for (size_t at = 0; (at = block.find("\r\n", at)) != std::string_view::npos; at += 2) ++dropped;
    }
  }
  text.size -= dropped;
  if (dropped > 0) text.block_starts = std::make_shared<const std::vector<int64_t>>(std::move(starts));
  return text;
}

/// The name of a Megatron data set without its .bin or .idx, if `path` names one.
std::optional<std::string> megatron_prefix(const std::string& path) {
  if (!is_file(path) && is_file(path + ".idx")) return path;
  if (!path.ends_with(".idx") && !path.ends_with(".bin")) return std::nullopt;
  std::string prefix = path.substr(0, path.size() - 4);
  return is_file(prefix + ".idx") ? std::optional(std::move(prefix)) : std::nullopt;
}

bool is_llm_c_shard(const MappedFile& file) {
  const int32_t magic = file.size() >= 4 ? file.number_at<int32_t>(0) : 0;
  return magic == kShardMagic16 || magic == kShardMagic32;
}

void check_holds_bare_tokens(const MappedFile& file, std::string_view head, const FileKind& seen, TokenType type) {
  const int bits = 8 * type.bytes;
  check(seen.use == FileKind::Use::unknown, "{} is {}, and not the {}-bit tokens that --token-bits says; {}.",
        file.path(), seen.name, bits, seen.use == FileKind::Use::none ? seen.remedy : "leave that option out");
  const int seen_bits = 8 * apparent_token_bytes(head);
  check(seen_bits <= bits, "{} seems to hold {}-bit tokens, and not the {}-bit ones that --token-bits says; {}.",
        file.path(), seen_bits, bits, seen_bits == 32 ? "give --token-bits 32" : "save them with numpy.save");
  check(file.size() % type.bytes == 0, "{} has {} bytes, which is no whole number of {}-bit tokens.", file.path(),
        file.size(), bits);
}

}  // namespace

DataKind data_kind(const std::string& path, std::optional<TokenType> headerless) {
  if (megatron_prefix(path)) return DataKind::tokens;
  if (is_folder(path) && !headerless) return DataKind::corpus;
  const MappedFile file(path);
  check(file.size() > 0, "{} is empty.", path);
  const std::string head = file.head(kHeadBytes);
  if (is_llm_c_shard(file) || head.starts_with(kNumpyMagic) || head.starts_with(DocumentFile::kMagic))
    return DataKind::tokens;

  const FileKind seen = identify_file(path, head);
  // A text may be held out beside bare tokens, if its name leaves no doubt.
  if (headerless && (!path.ends_with(".txt") || seen.use != FileKind::Use::text)) {
    check_holds_bare_tokens(file, head, seen, *headerless);
    return DataKind::tokens;
  }
  if (seen.use == FileKind::Use::corpus) return DataKind::corpus;
  check(seen.use == FileKind::Use::text, "{} is {}; {}.", path, seen.name, seen.remedy);
  check(!path.ends_with(".bin"),
        "{} is named .bin, but seems to be text. Name it .txt; or if it holds bare tokens, give --token-bits.", path);
  for (const char* ending : {".npy", ".npz", ".idx", ".parquet", ".arrow", ".gz", ".zst", ".bz2", ".xz", ".zip"}) {
    check(!path.ends_with(ending),
          "{} is named {}, but holds text, such as the error page of a failed download. Fetch it again; or if the text "
          "is the data, name it .txt.",
          path, ending);
  }
  return DataKind::text;
}

TokenFile open_token_file(const std::string& path, std::optional<TokenType> headerless) {
  if (const std::optional<std::string> prefix = megatron_prefix(path)) return open_megatron(*prefix);
  const MappedFile file(path);
  const DataKind kind = data_kind(path, headerless);
  check(kind != DataKind::corpus, "{} is {}; make a token file of it with weft-tokenize.", path,
        identify_file(path, file.head(kHeadBytes)).name);
  if (kind == DataKind::text) return open_text(file);
  if (is_llm_c_shard(file)) return open_llm_c_shard(file);
  if (file.head(DocumentFile::kMagic.size()) == DocumentFile::kMagic) return open_documents(file);
  if (file.head(kNumpyMagic.size()) == kNumpyMagic) return open_numpy(file);
  const TokenType type = headerless.value_or(TokenType{});
  return {file, 0, file.size() / type.bytes, type};
}

}  // namespace weft::detail
