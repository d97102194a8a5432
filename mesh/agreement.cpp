#include "weft/mesh/agreement.h"

#include <algorithm>

#include "weft/mesh/host_exchange.h"
#include "weft/runtime/error.h"

namespace weft::detail {
namespace {

const char* const kComparison = "a comparison of the ranks";

struct TextSummary {
  size_t size, hash;
  bool operator==(const TextSummary&) const = default;
};

std::string quote_line(std::string_view text, size_t begin) {
  if (begin >= text.size()) return "nothing more";
  return fmt::format("`{}`", text.substr(begin, text.find('\n', begin) - begin));
}

}  // namespace

void check_same_on_all_ranks(const DeviceMesh& mesh, std::string_view name, std::string_view text) {
  if (mesh.size() == 1) return;
  const TextSummary own{text.size(), std::hash<std::string_view>()(text)};
  const std::vector<TextSummary> summaries = all_gather_values(mesh, own, kComparison);
  const size_t other = std::ranges::find_if(summaries, [&](auto s) { return s != summaries[0]; }) - summaries.begin();
  if (other == summaries.size()) return;

  const bool quoted = mesh.rank() == 0 || mesh.rank() == static_cast<int>(other);
  const std::vector<std::string> texts = all_gather_text(mesh, std::string(quoted ? text : ""), kComparison);
  const std::vector<int> ranks = mesh.ranks();
  fail("{}", describe_difference(name, ranks[0], texts[0], ranks[other], texts[other]));
}

std::string describe_difference(std::string_view name, int rank, std::string_view text, int other_rank,
                                std::string_view other_text) {
  const std::string_view same(text.begin(), std::ranges::mismatch(text, other_text).in1);
  const size_t line = same.rfind('\n') + 1;
  return fmt::format(
      "ranks disagree about {}: rank {} has {}, but rank {} has {}. Start every rank with the same "
      "program, options and files.",
      name, rank, quote_line(text, line), other_rank, quote_line(other_text, line));
}

}  // namespace weft::detail
