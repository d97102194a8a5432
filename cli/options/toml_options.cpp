#include "weft/cli/options/toml_options.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <toml++/toml.h>

#include <algorithm>
#include <optional>

#include "weft/runtime/error.h"
#include "weft/train/io/file.h"

namespace weft::cli {

using namespace detail;

namespace {

/// A TOML string must be UTF-8, and a file's name need not be. Such a name is written as {bytes = [47, 255]}.
constexpr std::string_view kBytesKey = "bytes";

std::optional<std::string> word_of(const toml::node& value) {
  if (const auto* text = value.as_string()) return text->get();
  if (const auto* integer = value.as_integer()) return std::to_string(integer->get());
  if (const auto* real = value.as_floating_point()) return fmt::format("{}", real->get());
  if (const auto* flag = value.as_boolean()) return flag->get() ? "true" : "false";
  const toml::array* bytes = value.is_table() ? value.as_table()->get_as<toml::array>(kBytesKey) : nullptr;
  if (bytes == nullptr) return std::nullopt;
  std::string word;
  for (const toml::node& byte : *bytes) word += static_cast<char>(byte.value_or(0));
  return word;
}

void add_table(const toml::table& table, const std::string& prefix, const std::string& source, OptionValues& options) {
  for (const auto& [key, value] : table) {
    std::string name = prefix + std::string(key.str());
    std::ranges::replace(name, '_', '-');
    if (value.is_table() && !word_of(value)) {
      add_table(*value.as_table(), name == "train" ? "" : name + ".", source, options);
      continue;
    }
    check(!options.contains(name), "{} sets {} twice.", source, name);
    std::vector<std::string>& words = options[name];
    const auto add = [&](const toml::node& item) {
      const std::optional<std::string> word = word_of(item);
      check(word && word->find('\0') == std::string::npos,
            "{}, line {}: {} must be a string, a number, true or false, or a list of them.", source,
            item.source().begin.line, name);
      words.push_back(*word);
    };
    if (value.is_array()) {
      for (const toml::node& item : *value.as_array()) add(item);
    } else {
      add(value);
    }
  }
}

bool reads_back(const std::string& literal, const std::string& word) {
  try {
    const toml::table table = toml::parse("key = " + literal);
    return word_of(*table.get("key")) == word;
  } catch (const toml::parse_error&) {
    return false;
  }
}

std::string literal_of(const std::string& word) {
  if (reads_back(word, word)) return word;
  std::string quoted = "\"";
  std::vector<int> bytes;
  for (const char c : word) {
    const int byte = bytes.emplace_back(static_cast<unsigned char>(c));
    const bool needs_escape = byte < ' ' || byte == 0x7f || c == '"' || c == '\\';
    quoted += needs_escape ? fmt::format("\\u{:04X}", byte) : std::string(1, c);
  }
  quoted += '"';
  return reads_back(quoted, word) ? quoted : fmt::format("{{{} = [{}]}}", kBytesKey, fmt::join(bytes, ", "));
}

}  // namespace

OptionValues parse_options(std::string_view toml, const std::string& source) {
  check(toml.find('\0') == std::string_view::npos, "{} is not text in UTF-8, as TOML must be; save it as UTF-8.",
        source);
  OptionValues options;
  try {
    add_table(toml::parse(toml), "", source, options);
  } catch (const toml::parse_error& error) {
    fail("{}, line {}: {}. The file must be TOML in UTF-8, with lines such as model = \"tiny\".", source,
         error.source().begin.line, error.description());
  }
  return options;
}

OptionValues read_options(const std::string& path) { return parse_options(read_file(path, 64 << 20), path); }

std::string to_toml(const OptionValues& options) {
  std::string text;
  for (const auto& [name, words] : options) {
    std::vector<std::string> literals(words.size());
    std::ranges::transform(words, literals.begin(), literal_of);
    text += words.size() == 1 ? fmt::format("{} = {}\n", name, literals[0])
                              : fmt::format("{} = [{}]\n", name, fmt::join(literals, ", "));
  }
  return text;
}

}  // namespace weft::cli
