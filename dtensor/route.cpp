#include "weft/dtensor/route.h"

#include <algorithm>
#include <bit>
#include <set>

namespace weft::detail {
namespace {

/// How many leading splits of the two lists cut `extent` at the same places, whatever grains they name.
size_t shared_splits(const MeshShape& mesh, int64_t extent, const std::vector<Split>& a, const std::vector<Split>& b) {
  std::set<int64_t> piece_sizes{extent};
  size_t count = 0;
  for (; count < std::min(a.size(), b.size()) && a[count].axis == b[count].axis; ++count) {
    const int parts = mesh[a[count].axis].size;
    std::set<int64_t> next_sizes;
    for (const int64_t size : piece_sizes) {
      for (int i = 0; i < parts; ++i) {
        const Range piece = a[count].piece({0, size}, i, parts);
        if (piece != b[count].piece({0, size}, i, parts)) return count;
        next_sizes.insert(piece.size());
      }
    }
    piece_sizes = std::move(next_sizes);
  }
  return count;
}

std::optional<Hop> next_hop(const MeshShape& mesh, const Shape& shape, const Layout& from, const Layout& to) {
  // A dimension's splits form a stack. To go from {tp, dp} to {dp}, gather dp, gather tp, then split by dp again.
  std::vector<size_t> to_cut, to_join;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    const size_t shared = shared_splits(mesh, shape[dim], from.dims[dim], to.dims[dim]);
    if (shared < from.dims[dim].size()) {
      to_join.push_back(dim);
    } else if (shared < to.dims[dim].size()) {
      to_cut.push_back(dim);
    }
  }

  Layout after = from;
  const auto hop = [&](Hop::Kind kind, int axis) { return Hop{kind, axis, from, after}; };
  const auto next_split = [&](size_t dim) { return to.dims[dim][from.dims[dim].size()]; };

  for (const size_t dim : to_cut) {
    const Split split = next_split(dim);
    if (from.sharded() & axis_bit(split.axis)) continue;
    after.dims[dim].push_back(split);
    after.partial &= ~axis_bit(split.axis);
    return hop(after.partial == from.partial ? Hop::Kind::slice : Hop::Kind::reduce_scatter, split.axis);
  }
  if (const AxisSet to_reduce = from.partial & ~to.partial & ~to.sharded()) {
    const int axis = std::countr_zero(to_reduce);
    after.partial &= ~axis_bit(axis);
    return hop(Hop::Kind::all_reduce, axis);
  }
  if (!to_join.empty()) {
    const int axis = from.dims[to_join.front()].back().axis;
    after.dims[to_join.front()].pop_back();
    const auto taker = std::ranges::find(to_cut, axis, [&](size_t dim) { return next_split(dim).axis; });
    if (taker == to_cut.end()) return hop(Hop::Kind::all_gather, axis);
    after.dims[*taker].push_back(next_split(*taker));
    return hop(Hop::Kind::all_to_all, axis);
  }
  if (const AxisSet to_spread = to.partial & ~from.partial) {
    const int axis = std::countr_zero(to_spread);
    after.partial |= axis_bit(axis);
    return hop(Hop::Kind::keep_on_first, axis);
  }
  return std::nullopt;
}

}  // namespace

std::vector<Hop> route(const MeshShape& mesh, const Shape& shape, const Layout& from, const Layout& to) {
  std::vector<Hop> hops;
  if (from == to) return hops;
  while (auto hop = next_hop(mesh, shape, hops.empty() ? from : hops.back().after, to)) hops.push_back(std::move(*hop));
  return hops;
}

}  // namespace weft::detail
