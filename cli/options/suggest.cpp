#include "weft/cli/options/suggest.h"

#include <algorithm>
#include <cctype>
#include <cstdint>

namespace weft::cli {
namespace {

/// What other trainers call our options.
constexpr std::pair<std::string_view, std::string_view> kSynonyms[] = {{"learningrate", "lr"},
                                                                       {"outputdir", "out"},
                                                                       {"output", "out"},
                                                                       {"maxsteps", "steps"},
                                                                       {"numtrainepochs", "epochs"},
                                                                       {"maxgradnorm", "clip"},
                                                                       {"gradclip", "clip"},
                                                                       {"dataset", "data"},
                                                                       {"savesteps", "saveevery"},
                                                                       {"savetotallimit", "keep"},
                                                                       {"evalsteps", "validateevery"},
                                                                       {"force", "overwrite"}};

std::string letters_and_digits(std::string_view word) {
  std::string plain;
  for (const unsigned char c : word) {
    if (std::isalnum(c) != 0) plain += static_cast<char>(std::tolower(c));
  }
  return plain;
}

/// The fewest insertions, deletions, replacements and swaps of neighbours that turn one word into the other.
size_t edit_distance(const std::string& a, const std::string& b) {
  std::vector table(a.size() + 1, std::vector<size_t>(b.size() + 1));
  for (size_t i = 0; i <= a.size(); ++i) {
    for (size_t j = 0; j <= b.size(); ++j) {
      size_t& cost = table[i][j] = i + j;
      if (i == 0 || j == 0) continue;
      cost = std::min({table[i - 1][j] + 1, table[i][j - 1] + 1, table[i - 1][j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
        cost = std::min(cost, table[i - 2][j - 2] + 1);
    }
  }
  return table[a.size()][b.size()];
}

}  // namespace

std::string suggestion(std::string_view typed, const std::vector<std::string>& known) {
  std::string word = letters_and_digits(typed.substr(0, typed.find('=')));
  for (const auto& [theirs, ours] : kSynonyms) {
    if (word == theirs) word = ours;
  }
  std::string best;
  size_t least = SIZE_MAX;
  for (const std::string& name : known) {
    const std::string other = letters_and_digits(name);
    const size_t distance = edit_distance(word, other);
    const bool extends =
        std::min(word.size(), other.size()) >= 3 && (word.starts_with(other) || other.starts_with(word));
    if (distance >= least || (distance > std::max<size_t>(1, word.size() / 3) && !extends)) continue;
    least = distance;
    best = name;
  }
  return best.empty() ? "." : "; did you mean " + best + "?";
}

}  // namespace weft::cli
