// DTensors as text.

#include <algorithm>
#include <map>
#include <ostream>

#include "weft/dtensor/dtensor.h"
#include "weft/runtime/error.h"

namespace weft {

using namespace detail;

namespace {

using Bounds = std::pair<int64_t, int64_t>;

std::string bounds_text(Bounds bounds) { return fmt::format("{}:{}", bounds.first, bounds.second); }

}  // namespace

std::string to_string(const DTensor& tensor) {
  std::string held;
  for (size_t dim = 0; dim < tensor.ndim(); ++dim) {
    const Range range = tensor.local_range(dim);
    held += (dim > 0 ? ", " : "") + bounds_text({range.begin, range.end});
  }
  return fmt::format("{}{} with {}; rank {} holds [{}]", name_of(tensor.dtype()), to_string(tensor.shape()),
                     to_string(tensor.layout(), tensor.mesh()), tensor.mesh().rank(), held);
}

std::ostream& operator<<(std::ostream& out, const DTensor& tensor) { return out << to_string(tensor); }

std::string draw_sharding(const DTensor& tensor) {
  check(tensor.ndim() == 1 || tensor.ndim() == 2,
        "draw_sharding: a tensor of shape {} has no picture; print it instead.", to_string(tensor.shape()));
  const MeshShape& mesh = tensor.mesh().shape();
  std::map<Bounds, std::map<Bounds, std::string>> holders;
  size_t width = 0;
  for (int rank = 0; rank < tensor.mesh().size(); ++rank) {
    const auto bounds = [&](size_t dim) {
      const Range range = tensor.layout().range_at(mesh, coordinates_of(mesh, rank), tensor.shape(), dim);
      return Bounds{range.begin, range.end};
    };
    const Bounds rows = bounds(0), cols = tensor.ndim() == 2 ? bounds(1) : Bounds{0, 1};
    if (rows.first == rows.second || cols.first == cols.second) continue;
    std::string& cell = holders[rows][cols];
    cell += (cell.empty() ? "rank " : tensor.layout().partial ? " + " : ", ") + std::to_string(rank);
    width = std::max({width, cell.size(), bounds_text(rows).size(), bounds_text(cols).size()});
  }
  if (holders.empty()) return "(no elements)\n";

  std::string heading = fmt::format("{:{}} ", "", width), rule = heading + '+';
  for (const auto& [cols, cell] : holders.begin()->second) {
    heading += fmt::format("  {:{}} ", bounds_text(cols), width);
    rule += std::string(width + 2, '-') + '+';
  }
  heading.erase(heading.find_last_not_of(' ') + 1);
  std::string text = (tensor.ndim() == 2 ? heading + '\n' : "") + rule + '\n';
  for (const auto& [rows, cells] : holders) {
    text += fmt::format("{:>{}} |", bounds_text(rows), width);
    for (const auto& [cols, cell] : cells) text += fmt::format(" {:{}} |", cell, width);
    text += '\n' + rule + '\n';
  }
  return text;
}

}  // namespace weft
