#include "weft/mesh/patience.h"

#include <fmt/format.h>

#include <cstdio>

namespace weft::detail {

std::string name_ranks(std::span<const int> ranks) {
  std::string text = ranks.size() == 1 ? "rank" : "ranks";
  for (size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    text += fmt::format("{} {}", first == 0 ? "" : ",", ranks[first]);
    if (last > first) text += fmt::format("-{}", ranks[last]);
  }
  return text;
}

void Patience::print_warning(int rank, double seconds, std::span<const int> awaited, const std::string& activity) {
  if (awaited.empty()) return;
  const std::string line =
      fmt::format("warning: rank {} has waited {:.0f} s for {} in {}.\n", rank, seconds, name_ranks(awaited), activity);
  std::fputs(line.c_str(), stderr);
}

}  // namespace weft::detail
