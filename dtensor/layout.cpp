#include "weft/dtensor/layout.h"

#include <algorithm>

#include "weft/runtime/error.h"

namespace weft {

using namespace detail;

Range Split::piece(Range whole, int index, int parts) const {
  const auto boundary = [&](int64_t i) {
    if (owner >= 0) return i > owner ? whole.size() : 0;
    if (grain == 0) return i * ceil_div<int64_t>(whole.size(), parts);
    const int64_t grains = ceil_div(whole.size(), grain);
    return (i * (grains / parts) + std::min(i, grains % parts)) * grain;
  };
  return {std::min(whole.begin + boundary(index), whole.end), std::min(whole.begin + boundary(index + 1), whole.end)};
}

AxisSet Layout::sharded() const {
  AxisSet axes = 0;
  for (const auto& splits : dims) {
    for (const Split& split : splits) axes |= axis_bit(split.axis);
  }
  return axes;
}

std::optional<std::pair<size_t, Split>> Layout::split_by(int axis) const {
  for (size_t dim = 0; dim < dims.size(); ++dim) {
    const auto split = std::ranges::find(dims[dim], axis, &Split::axis);
    if (split != dims[dim].end()) return std::pair{dim, *split};
  }
  return std::nullopt;
}

Placement Layout::placement(int axis) const {
  if (const auto found = split_by(axis)) return Shard{static_cast<int>(found->first), found->second.grain};
  return partial & axis_bit(axis) ? Placement{Partial{}} : Replicate{};
}

Layout Layout::with(const DeviceMesh& mesh, const std::vector<Placement>& placements) const {
  if (std::ssize(placements) != mesh.ndim()) {
    fail("the mesh {} needs one placement for each of its {} axes, but got {}.", to_string(mesh.shape()), mesh.ndim(),
         placements.size());
  }
  const auto ndim = static_cast<int>(dims.size());
  const AxisSet axes = axes_of(mesh);
  Layout result = *this;
  result.partial &= ~axes;
  for (auto& splits : result.dims) std::erase_if(splits, [&](Split split) { return axes & axis_bit(split.axis); });

  for (int i = 0; i < mesh.ndim(); ++i) {
    const auto* shard = std::get_if<Shard>(&placements[i]);
    if (shard && (shard->dim < -ndim || shard->dim >= ndim || shard->grain < 0)) {
      fail("Shard({}) with grain {} doesn't fit a tensor of {} dimensions.", shard->dim, shard->grain, ndim);
    }
    for (const int axis : mesh.root_axes(i)) {
      if (!(axes & axis_bit(axis))) continue;
      if (shard) result.dims[(shard->dim + ndim) % ndim].push_back({axis, shard->grain});
      if (std::holds_alternative<Partial>(placements[i])) result.partial |= axis_bit(axis);
    }
  }
  // Asking one axis for the placement that it has must not reorder the splits.
  const bool unchanged = mesh.ndim() == 1 && result.partial == partial &&
                         std::ranges::equal(result.dims, dims, std::ranges::is_permutation);
  return unchanged ? *this : result;
}

Range Layout::local_range(const DeviceMesh& mesh, const Shape& shape, size_t dim) const {
  if (dims[dim].empty()) return {0, shape[dim]};
  const DeviceMesh whole = mesh.root();
  return range_at(whole.shape(), coordinates_of(whole.shape(), whole.rank()), shape, dim);
}

Range Layout::range_at(const MeshShape& mesh, const std::vector<int>& coordinates, const Shape& shape,
                       size_t dim) const {
  Range range{0, shape[dim]};
  for (const Split& split : dims[dim]) range = split.piece(range, coordinates[split.axis], mesh[split.axis].size);
  return range;
}

Shape Layout::local_shape(const DeviceMesh& mesh, const Shape& shape) const {
  Shape local(shape.size());
  for (size_t dim = 0; dim < shape.size(); ++dim) local[dim] = local_range(mesh, shape, dim).size();
  return local;
}

std::string to_string(const Layout& layout, const DeviceMesh& mesh) {
  const MeshShape axes = mesh.root().shape();
  std::string text;
  const auto add = [&](const std::string& placement, int axis) {
    text += fmt::format("{}{} on {}", text.empty() ? "" : ", ", placement, axes[axis].name);
  };
  for (size_t dim = 0; dim < layout.dims.size(); ++dim) {
    for (const auto [axis, grain, owner] : layout.dims[dim]) {
      const std::string shard =
          grain > 1 ? fmt::format("Shard({}, grain {})", dim, grain) : fmt::format("Shard({})", dim);
      add(owner >= 0 ? fmt::format("Stage({})", owner) : shard, axis);
    }
  }
  for (int axis = 0; axis < std::ssize(axes); ++axis) {
    if (layout.partial & axis_bit(axis)) add("Partial", axis);
  }
  return text.empty() ? "Replicate" : text;
}

}  // namespace weft
