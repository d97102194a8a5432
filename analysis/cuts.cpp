#include "weft/analysis/cuts.h"

#include <algorithm>
#include <map>

namespace weft::detail {

void Cuts::add(const Layout& layout, const Shape& shape) {
  for (size_t dim = 0; dim < layout.dims.size(); ++dim) {
    if (!layout.dims[dim].empty()) add({shape[dim], layout.dims[dim]});
  }
}

void Cuts::add(const Cut& cut) {
  if (std::ranges::find(cuts_, cut) == cuts_.end()) cuts_.push_back(cut);
}

void Cuts::observe_heads(int64_t columns, const std::vector<Split>& splits, int64_t group) {
  add({columns, splits, group});
}

void Cuts::observe(const OpCall& op, std::vector<Edge>& /*inputs*/) {
  for (const Sharding::Port& port : op.sharding().inputs) add(port.layout, port.shape);
  for (const Sharding::Port& port : op.sharding().outputs) add(port.layout, port.shape);
}

std::vector<int> Cuts::first_alike(const MeshShape& mesh) const {
  std::map<std::vector<int64_t>, int> first_with_sizes;
  std::vector<int> firsts(rank_count(mesh));
  std::vector<int64_t> sizes;
  for (int rank = 0; rank < std::ssize(firsts); ++rank, sizes.clear()) {
    const std::vector<int> coordinates = coordinates_of(mesh, rank);
    for (const auto& [extent, splits, group] : cuts_) {
      // A collective undoes one split at a time, so the sizes on the way count too.
      Range range{0, extent};
      for (const Split& split : splits) {
        if (group > 1) sizes.push_back(range.begin % group);
        range = split.piece(range, coordinates[split.axis], mesh[split.axis].size);
        sizes.push_back(range.size());
        if (group > 1) sizes.push_back(ceil_div(range.end, group) - range.begin / group);
      }
    }
    firsts[rank] = first_with_sizes.try_emplace(sizes, rank).first->second;
  }
  return firsts;
}

}  // namespace weft::detail
