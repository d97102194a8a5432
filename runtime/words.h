#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace weft::detail {

/// "1 row" or "2 rows", for a noun whose plural adds an s.
inline std::string counted(int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

/// The names in quotes and with commas between them, or "none".
inline std::string quoted_list(const std::vector<std::string_view>& names) {
  return names.empty() ? "none" : fmt::format(R"("{}")", fmt::join(names, R"(", ")"));
}

}  // namespace weft::detail
