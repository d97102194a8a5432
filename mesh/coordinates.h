#pragma once

#include <vector>

#include "weft/mesh/device_mesh.h"

// Arithmetic on the ranks and axes of a whole mesh.

namespace weft {

/// A set of axes of the whole mesh: bit i is axis i.
using AxisSet = uint64_t;
constexpr AxisSet axis_bit(int axis) { return AxisSet{1} << axis; }

namespace detail {

/// The axes of `mesh` that have more than one rank. The others never appear in a layout, and so cost nothing.
AxisSet axes_of(const DeviceMesh& mesh);
/// Those of the mesh's axes that are in `axes`.
MeshShape axes_in(const MeshShape& mesh, AxisSet axes);

/// Where `rank` lies along each axis.
std::vector<int> coordinates_of(const MeshShape& mesh, int rank);
/// The inverse of `coordinates_of`.
int rank_at(const MeshShape& mesh, const std::vector<int>& coordinates);
/// The lowest of the ranks that differ from `rank` only on `axes`.
int first_along(const MeshShape& mesh, int rank, AxisSet axes);
/// Whether this rank is at coordinate 0 on each of `axes`.
bool is_first_on(const DeviceMesh& mesh, AxisSet axes);

}  // namespace detail

}  // namespace weft
