#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace weft::detail {

/// The config.json of a model shape that has a name, such as "tiny" or "llama3-8b".
std::optional<std::string> preset_config_json(std::string_view name);

/// "tiny, small, ..."
std::string preset_names();

}  // namespace weft::detail
