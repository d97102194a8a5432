#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace weft::cli {

/// Options by their names without the dashes, each with the words that would follow it on a command line. A flag has
/// the word "true" or "false". Those of a TOML table other than [train] are named "table.key".
using OptionValues = std::map<std::string, std::vector<std::string>>;

/// A key may be spelt with "_" for "-". `source` is what errors call the text.
OptionValues parse_options(std::string_view toml, const std::string& source);
OptionValues read_options(const std::string& path);

/// TOML from which `parse_options` gives back exactly these words, whatever bytes they hold.
std::string to_toml(const OptionValues& options);

}  // namespace weft::cli
