#include "weft/mesh/device_mesh.h"

#include <algorithm>
#include <map>

#include "weft/runtime/error.h"

namespace weft {

/// A mesh's axes, in terms of the whole mesh's.
struct DeviceMesh::Selection {
  MeshShape shape;
  std::vector<std::vector<int>> root_axes;  ///< For each axis of `shape`.
  std::vector<int> spanned;                 ///< All of those in order, less the ones of size 1.
  int size = 1;
  int rank = 0;
};

/// What all the slices of a mesh share on one rank.
struct DeviceMesh::State {
  RankResources resources;
  std::vector<int> strides;  ///< For each axis, how far apart neighbours' ranks are.
  std::shared_ptr<const Selection> whole;
  std::map<std::vector<int>, std::unique_ptr<Communicator>> communicators;  ///< By Selection::spanned.
  MeshShape shape;

  int coordinate(int axis) const { return resources.world->rank() / strides[axis] % shape[axis].size; }

  /// The lowest rank among those that differ from this one only on `axes`.
  int first_rank(const std::vector<int>& axes) const {
    int rank = resources.world->rank();
    for (const int axis : axes) rank -= coordinate(axis) * strides[axis];
    return rank;
  }
};

DeviceMesh::DeviceMesh(MeshShape shape, RankResources resources) : state_(std::make_shared<State>()) {
  int stride = rank_count(shape);
  check(stride == resources.world->size(), R"(mesh "{}" has {} ranks, but {} were launched.)", to_string(shape), stride,
        resources.world->size());
  std::vector<std::vector<int>> axes;
  for (const MeshAxis& axis : shape) {
    axes.push_back({static_cast<int>(axes.size())});
    state_->strides.push_back(stride /= axis.size);
  }
  state_->resources = std::move(resources);
  state_->shape = shape;
  selection_ = state_->whole = select(std::move(shape), std::move(axes)).selection_;
  for (int axis = 0; axis < ndim(); ++axis) root_axis(axis).communicator();
}

DeviceMesh DeviceMesh::select(MeshShape shape, std::vector<std::vector<int>> root_axes) const {
  Selection selection{std::move(shape), std::move(root_axes)};
  for (const std::vector<int>& axes : selection.root_axes) {
    for (const int axis : axes) {
      const int extent = state_->shape[axis].size;
      if (extent > 1) selection.spanned.push_back(axis);
      selection.size *= extent;
      selection.rank = selection.rank * extent + state_->coordinate(axis);
    }
  }
  DeviceMesh mesh = *this;
  mesh.selection_ = std::make_shared<const Selection>(std::move(selection));
  return mesh;
}

const MeshShape& DeviceMesh::shape() const { return selection_->shape; }
int DeviceMesh::size() const { return selection_->size; }
int DeviceMesh::rank() const { return selection_->rank; }
const std::vector<int>& DeviceMesh::root_axes(int dim) const { return selection_->root_axes.at(dim); }
Device& DeviceMesh::device() const { return *state_->resources.device; }
Kernels& DeviceMesh::kernels() const { return *state_->resources.kernels; }

bool DeviceMesh::has_axis(std::string_view name) const {
  return std::ranges::find(shape(), name, &MeshAxis::name) != shape().end();
}

std::vector<int> DeviceMesh::ranks() const {
  std::vector<int> ranks{state_->first_rank(selection_->spanned)};
  for (const int axis : selection_->spanned) {
    std::vector<int> finer;
    for (const int rank : ranks) {
      for (int i = 0; i < state_->shape[axis].size; ++i) finer.push_back(rank + i * state_->strides[axis]);
    }
    ranks = std::move(finer);
  }
  return ranks;
}

DeviceMesh DeviceMesh::operator[](std::string_view name) const { return slice({std::string(name)}); }

DeviceMesh DeviceMesh::slice(const std::vector<std::string>& names) const {
  MeshShape sliced;
  std::vector<std::vector<int>> axes;
  for (const std::string& name : names) {
    const auto axis = std::ranges::find(shape(), name, &MeshAxis::name);
    if (axis == shape().end()) fail(R"(mesh "{}" has no axis "{}".)", to_string(shape()), name);
    check(std::ranges::count(names, name) == 1, R"(slice: the axis "{}" is named twice.)", name);
    sliced.push_back(*axis);
    axes.push_back(root_axes(static_cast<int>(axis - shape().begin())));
  }
  return select(std::move(sliced), std::move(axes));
}

DeviceMesh DeviceMesh::flatten(std::string name) const {
  std::vector<int> merged;
  for (const std::vector<int>& axes : selection_->root_axes) merged.insert(merged.end(), axes.begin(), axes.end());
  return select({{std::move(name), size()}}, {merged});
}

DeviceMesh DeviceMesh::root() const {
  DeviceMesh mesh = *this;
  mesh.selection_ = state_->whole;
  return mesh;
}

DeviceMesh DeviceMesh::root_axis(int index) const { return select({state_->shape.at(index)}, {{index}}); }

Communicator& DeviceMesh::communicator() const {
  Communicator& world = *state_->resources.world;
  const std::vector<int>& spanned = selection_->spanned;
  if (spanned == state_->whole->spanned) return world;
  std::unique_ptr<Communicator>& made = state_->communicators[spanned];
  if (!made) {
    made = spanned.empty() ? make_solo_communicator(device())
                           : world.split(state_->first_rank(spanned), rank(), deadline());
  }
  return *made;
}

Deadline DeviceMesh::deadline() const { return deadline_after(state_->resources.timeout); }

}  // namespace weft
