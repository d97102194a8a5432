#pragma once

#include "weft/launch/process_group.h"
#include "weft/mesh/device_mesh.h"

namespace weft::process {

/// This process's device, and its communicator with the rest of `group`: Gloo's on the CPU, NCCL's on a GPU.
/// Rank 0 says on standard error how the mesh lies over the hosts.
RankResources connect(ProcessGroup& group, const MeshShape& shape, DeviceKind device);

/// A line on which ranks are where, and a warning if tensor parallelism has to cross hosts.
std::string describe_layout(const MeshShape& shape, const std::vector<Member>& members);

}  // namespace weft::process
