#include "weft/train/data/file_kind.h"

#include <algorithm>
#include <cctype>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <string>

namespace weft::detail {
namespace {

using namespace std::string_view_literals;
using FileUse = FileKind::Use;

struct Signature {
  size_t offset;
  std::string_view magic;
  FileKind kind;
};

constexpr std::string_view kExtractText = "extract its text first";
constexpr FileKind kWideText{FileUse::none, "text in UTF-16 or UTF-32",
                             "save it as UTF-8, or name it .bin if it holds tokens"};
constexpr FileKind kArrow{FileUse::none, "an Arrow file", "save the data set with to_parquet or to_json"};
constexpr FileKind kWeights{FileUse::none, "a file of weights or of pickled Python objects",
                            "give text or token files"};

constexpr Signature kSignatures[] = {
    {0, "\x1F\x8B\x08", {FileUse::corpus, "compressed with gzip"}},
    {0, "\x28\xB5\x2F\xFD", {FileUse::corpus, "compressed with Zstandard"}},
    {0, "\x50\x2A\x4D\x18", {FileUse::corpus, "compressed with Zstandard"}},
    {0, "\xFD\x37zXZ\0"sv, {FileUse::corpus, "compressed with xz"}},
    {4, "1AY&SY", {FileUse::corpus, "compressed with bzip2"}},
    {0, "PAR1\x15", {FileUse::corpus, "a Parquet file"}},
    {0, "%PDF-", {FileUse::none, "a PDF", kExtractText}},
    {0, "{\\rtf1", {FileUse::none, "an RTF document", kExtractText}},
    {0, "\xD0\xCF\x11\xE0", {FileUse::none, "an office document", kExtractText}},
    {0, "SQLite format 3\0"sv, {FileUse::none, "an SQLite database", kExtractText}},
    {0, "\x89PNG", {FileUse::none, "a PNG image", kExtractText}},
    {0, "\xFF\xD8\xFF", {FileUse::none, "a JPEG image", kExtractText}},
    {0, "PK\x03\x04", {FileUse::none, "a zip archive (as .npz, .pt and .docx files are)", "unpack it first"}},
    {0, "7z\xBC\xAF", {FileUse::none, "a 7-Zip archive", "unpack it first"}},
    {0, "\x04\x22\x4D\x18", {FileUse::none, "compressed with LZ4", "unpack it first"}},
    {257, "ustar\0"sv, {FileUse::none, "a tar archive", "unpack it first"}},
    {257, "ustar  \0"sv, {FileUse::none, "a tar archive", "unpack it first"}},
    {0, "\x89HDF", {FileUse::none, "an HDF5 file", "save its tokens with numpy.save"}},
    {0, "ARROW1\0"sv, kArrow},
    {0, "\xFF\xFF\xFF\xFF", kArrow},
    {0, "GGUF\x03", kWeights},
    {0, "\x80\x04\x95", kWeights},
    {0, "\x80\x05\x95", kWeights},
    {4, "\0\0\0\0{\""sv, kWeights},
    {0, "MMIDIDX\0"sv, {FileUse::none, "a Megatron index", "name it .idx, beside a .bin of the same name"}},
    {0, "version https://git-lfs", {FileUse::none, "a Git LFS pointer", "fetch the file itself with git lfs pull"}},
};

/// Text has next to none of these, compressed data a tenth, and tokens more.
bool is_control(unsigned char byte) { return byte < 0x20 && (byte < '\b' || byte > '\r') && byte != 0x1B; }

bool seems_text(std::string_view head) { return std::ranges::count_if(head, is_control) <= std::ssize(head) / 32; }

/// In UTF-16 the spaces of any script have a zero byte, always on the same side, and there are no control characters.
bool seems_utf16(std::string_view head) {
  for (const size_t high : {0, 1}) {
    size_t plain = 0, controls = 0, blanks = 0;
    for (size_t at = 0; at + 1 < head.size(); at += 2) {
      if (head[at + high] != 0) continue;
      const char low = head[at + 1 - high];
      ++(is_control(low) ? controls : plain);
      blanks += low == ' ' || low == '\n';
    }
    if (plain > head.size() / 256 && controls <= plain / 64 && blanks > plain / 32) return true;
  }
  return false;
}

/// Whether the first line opens an object and names a key, or an array of objects begins.
bool seems_json(std::string_view text) {
  const auto take = [&](std::string_view blanks, std::string_view token) {
    text.remove_prefix(std::min(text.find_first_not_of(blanks), text.size()));
    const bool found = text.starts_with(token);
    if (found) text.remove_prefix(token.size());
    return found;
  };
  take("", "\xEF\xBB\xBF");
  const bool in_array = take(" \t\r\n", "[");
  if (!take(" \t\r\n", "{") || !take(in_array ? " \t\r\n" : " \t", "\"")) return false;
  text.remove_prefix(std::min(text.find_first_of("\"\n"), text.size()));
  return take("", "\"") && take(" \t", ":");
}

/// Whether the upper half of every `Whole` is about zero while the lower half is in use.
template <class Whole>
bool has_idle_upper_halves(std::string_view head) {
  constexpr int kHalf = 4 * sizeof(Whole);
  const size_t count = head.size() / sizeof(Whole);
  Whole most_upper = 0, most_lower = 0;
  size_t lower_in_use = 0;
  for (size_t index = 0; index < count; ++index) {
    Whole value = 0;
    std::memcpy(&value, head.data() + index * sizeof value, sizeof value);
    const Whole lower = value << kHalf >> kHalf;
    most_upper = std::max<Whole>(most_upper, value >> kHalf);
    most_lower = std::max(most_lower, lower);
    lower_in_use += lower != 0;
  }
  // An id below half a million has an upper half below 8.
  return count >= 8 && lower_in_use >= 8 && (most_upper == 0 || (most_upper < 8 && most_lower >= 1024));
}

}  // namespace

FileKind identify_file(std::string_view path, std::string_view head) {
  for (const auto& [offset, magic, kind] : kSignatures) {
    if (head.substr(std::min(offset, head.size())).starts_with(magic)) return kind;
  }
  std::string name(path);
  for (char& letter : name) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  const auto is_named = [&](std::initializer_list<std::string_view> ends) {
    return std::ranges::any_of(ends, [&](std::string_view end) { return name.ends_with(end); });
  };
  // Bare 16-bit tokens may be the bytes of text, and a few of any width may pass for letters.
  const bool named_as_tokens = is_named({".bin"});
  const bool has_mark = head.starts_with("\xFF\xFE") || head.starts_with("\xFE\xFF");
  if (!named_as_tokens && (has_mark || seems_utf16(head))) return kWideText;
  if (!seems_text(head) || (named_as_tokens && head.size() < 256)) {
    return {FileUse::unknown, "neither text nor a token file with a header",
            "if it holds bare tokens, give their width: --token-bits 16 (as nanoGPT writes them) or 32"};
  }
  if (is_named({".json", ".jsonl", ".ndjson"}) || seems_json(head)) return {FileUse::corpus, "JSON or JSON Lines"};
  if (is_named({".csv", ".tsv"})) return {FileUse::corpus, "a table"};
  return {FileUse::text, is_named({".md"}) ? "text (Markdown)" : "text"};
}

int apparent_token_bytes(std::string_view head) {
  return has_idle_upper_halves<uint64_t>(head) ? 8 : has_idle_upper_halves<uint32_t>(head) ? 4 : 2;
}

}  // namespace weft::detail
