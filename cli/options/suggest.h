#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace weft::cli {

/// "; did you mean X?" for the one of `known` that `typed` is most likely a slip for, or "." if none is close.
std::string suggestion(std::string_view typed, const std::vector<std::string>& known);

}  // namespace weft::cli
