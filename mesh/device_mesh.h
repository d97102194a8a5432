#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "weft/mesh/communicator.h"
#include "weft/runtime/device.h"

namespace weft {

class Kernels;

struct MeshAxis {
  std::string name;
  int size = 1;
  bool operator==(const MeshAxis&) const = default;
};

/// Outermost axis first: ranks that differ only in the last axis are neighbours.
using MeshShape = std::vector<MeshAxis>;

inline constexpr int kMaxMeshRanks = 1 << 20;
inline constexpr int kMaxMeshAxes = 8;

/// Reads "dp=2,tp=2".
MeshShape parse_mesh_shape(std::string_view text);
std::string to_string(const MeshShape& shape);
/// The number of ranks. An error unless the axes have distinct names and positive sizes, within the limits above.
int rank_count(const MeshShape& shape);

/// What one rank works with.
struct RankResources {
  std::shared_ptr<Device> device;
  std::shared_ptr<Kernels> kernels;
  std::unique_ptr<Communicator> world;
  std::chrono::duration<double> timeout{};
};

/// One rank's handle to an N-D grid of ranks with named axes, or to the slice of that grid which holds this rank.
class DeviceMesh {
 public:
  DeviceMesh() = default;
  /// Every rank of `resources.world` calls this; it makes a subcommunicator for each axis. `launch` does it for you.
  DeviceMesh(MeshShape shape, RankResources resources);

  const MeshShape& shape() const;
  int ndim() const { return static_cast<int>(shape().size()); }
  bool has_axis(std::string_view name) const;

  /// The number of ranks in this mesh, and this one's row-major index among them: mesh["tp"].rank() is a coordinate.
  int size() const;
  int rank() const;
  /// The members' ranks in the whole mesh, in this mesh's order.
  std::vector<int> ranks() const;

  /// The 1-D mesh along one axis.
  DeviceMesh operator[](std::string_view name) const;
  /// The mesh along several axes, in the order given.
  DeviceMesh slice(const std::vector<std::string>& names) const;
  /// The same ranks in the same order, as one axis.
  DeviceMesh flatten(std::string name) const;

  /// The whole mesh that this one was sliced from, and one of its axes by index.
  DeviceMesh root() const;
  DeviceMesh root_axis(int index) const;
  /// The axes of the whole mesh that make up this mesh's axis `dim`: one, or several if it was flattened.
  const std::vector<int>& root_axes(int dim) const;
  /// Whether the two are slices of the same whole mesh on the same rank.
  bool shares_root_with(const DeviceMesh& other) const { return state_ == other.state_; }

  /// Over this mesh's ranks. One that spans several axes but not all is made on first use, by every rank at once.
  Communicator& communicator() const;
  /// When a wait that begins now should give up.
  Deadline deadline() const;

  Device& device() const;
  Kernels& kernels() const;

 private:
  struct State;
  struct Selection;

  DeviceMesh select(MeshShape shape, std::vector<std::vector<int>> root_axes) const;

  std::shared_ptr<State> state_;
  std::shared_ptr<const Selection> selection_;
};

}  // namespace weft
