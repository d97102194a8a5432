#pragma once

#include "weft/kernels/kernels.h"
#include "weft/mesh/device_mesh.h"

namespace weft {

/// What a program depends on, besides the model and the mesh. None of it need be present.
struct Platform {
  DeviceKind device = DeviceKind::cpu;
  /// As Communicator::runs_beside_compute: true for NCCL and for TCP, false for threads on the CPU.
  bool overlaps = device == DeviceKind::cuda;

  static Platform of(const DeviceMesh& mesh) {
    return {mesh.device().kind(), mesh.root().communicator().runs_beside_compute()};
  }
};

namespace detail {

/// Rank `rank` of a mesh that isn't there. Its device counts allocations without making them, runs no instruction and
/// has no peers. Every tensor reads as zeros, and its address must not be used.
DeviceMesh make_dry_mesh(const MeshShape& shape, int rank, Platform platform);

}  // namespace detail

}  // namespace weft
