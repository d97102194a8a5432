#pragma once

#include <chrono>
#include <functional>
#include <optional>

#include "weft/kernels/kernels.h"
#include "weft/mesh/device_mesh.h"

namespace weft {

struct LaunchOptions {
  std::optional<DeviceKind> device;  ///< By default CUDA where there is a GPU, else the CPU.
  KernelOptions kernels;
  std::chrono::duration<double> timeout = std::chrono::minutes(10);  ///< How long a rank waits for the others.
  /// Plugs in a communicator of your own. Each rank calls it with the built-in one over all ranks, to wrap, or to use
  /// for setting up a replacement. The mesh's other communicators are split from the result.
  std::function<std::unique_ptr<Communicator>(std::unique_ptr<Communicator>, Device&)> communicator;
};

/// The most ranks that one process runs as threads.
inline constexpr int kMaxThreadRanks = 256;

/// Calls `body` once for each rank of the mesh, each on a thread of its own: on the CPU, on a GPU each over NCCL, or
/// as fake devices on one GPU when ranks outnumber GPUs. An exception on one rank ends them all and is rethrown here.
/// If `weft launch`, torchrun, srun or mpirun has started several processes, each is one rank instead, and calls `body`
/// on this thread.
void launch(const MeshShape& shape, const LaunchOptions& options, const std::function<void(DeviceMesh)>& body);

inline void launch(const MeshShape& shape, const std::function<void(DeviceMesh)>& body) { launch(shape, {}, body); }

}  // namespace weft
