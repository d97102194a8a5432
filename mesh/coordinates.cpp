#include "weft/mesh/coordinates.h"

namespace weft {

using namespace detail;

AxisSet detail::axes_of(const DeviceMesh& mesh) {
  AxisSet axes = 0;
  for (int dim = 0; dim < mesh.ndim(); ++dim) {
    for (const int axis : mesh.root_axes(dim)) {
      if (mesh.root_axis(axis).size() > 1) axes |= axis_bit(axis);
    }
  }
  return axes;
}

std::vector<int> detail::coordinates_of(const MeshShape& mesh, int rank) {
  std::vector<int> coordinates(mesh.size());
  for (size_t axis = mesh.size(); axis-- > 0; rank /= mesh[axis].size) coordinates[axis] = rank % mesh[axis].size;
  return coordinates;
}

int detail::rank_at(const MeshShape& mesh, const std::vector<int>& coordinates) {
  int rank = 0;
  for (size_t axis = 0; axis < mesh.size(); ++axis) rank = rank * mesh[axis].size + coordinates[axis];
  return rank;
}

int detail::first_along(const MeshShape& mesh, int rank, AxisSet axes) {
  std::vector<int> coordinates = coordinates_of(mesh, rank);
  for (int axis = 0; axis < std::ssize(mesh); ++axis) {
    if (axes & axis_bit(axis)) coordinates[axis] = 0;
  }
  return rank_at(mesh, coordinates);
}

MeshShape detail::axes_in(const MeshShape& mesh, AxisSet axes) {
  MeshShape chosen;
  for (int axis = 0; axis < std::ssize(mesh); ++axis) {
    if (axes & axis_bit(axis)) chosen.push_back(mesh[axis]);
  }
  return chosen;
}

bool detail::is_first_on(const DeviceMesh& mesh, AxisSet axes) {
  const DeviceMesh whole = mesh.root();
  return first_along(whole.shape(), whole.rank(), axes) == whole.rank();
}

}  // namespace weft
