#pragma once

#include "weft/launch/launch.h"
#include "weft/mesh/job.h"

namespace weft::detail {

namespace process {
class ProcessGroup;
}  // namespace process

/// What a rank needs to open connections of its own beside the mesh's.
struct RankContext {
  std::shared_ptr<Job> job;
  const process::ProcessGroup* group = nullptr;  ///< Null if the ranks are threads.
  KernelOptions kernels;  ///< With its share of the cores. `spin` says whether it has one to itself, and so may poll.
};

using RankBody = std::function<void(const DeviceMesh&, const RankContext&)>;

/// `launch`, for a body that takes its context too.
void launch_ranks(const MeshShape& shape, const LaunchOptions& options, const RankBody& body);

}  // namespace weft::detail
