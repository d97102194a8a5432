#include "weft/pipeline/balance.h"

#include <algorithm>
#include <cmath>

namespace weft::detail {

std::vector<size_t> balance(std::span<const double> costs, size_t parts) {
  struct Best {
    double largest = INFINITY;
    double squares = 0;  ///< Breaks ties towards even runs.
    size_t last_begins = 0;
  };
  // best[p][n] divides the first n items into p runs.
  std::vector best(parts + 1, std::vector<Best>(costs.size() + 1));
  best[0][0].largest = 0;
  for (size_t p = 1; p <= parts; ++p) {
    for (size_t n = p; n <= costs.size(); ++n) {
      double run = 0;
      for (size_t begin = n; begin-- > p - 1;) {
        run += costs[begin];
        const Best& rest = best[p - 1][begin];
        const Best option{std::max(rest.largest, run), rest.squares + run * run, begin};
        Best& held = best[p][n];
        if (std::pair{option.largest, option.squares} < std::pair{held.largest, held.squares}) held = option;
      }
    }
  }
  std::vector<size_t> firsts(parts);
  for (size_t p = parts, n = costs.size(); p > 0; --p) n = firsts[p - 1] = best[p][n].last_begins;
  return firsts;
}

}  // namespace weft::detail
