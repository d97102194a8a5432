#pragma once

#include "weft/launch/process_group.h"
#include "weft/mesh/device_mesh.h"

namespace weft::detail::process {

/// Makes this process's device, and its communicator with the rest of `group`: over TCP on the CPU, NCCL on a GPU.
/// Rank 0 says on standard error how the mesh lies over the hosts.
RankResources connect(ProcessGroup& group, const MeshShape& shape, DeviceKind device);

/// For a job on one host. NCCL's ranks meet over sockets even there, and by default it listens on an outward interface.
/// Its only setting for that is an environment variable, which this sets unless the user has.
void keep_nccl_on_loopback();

/// A line on which ranks are where, and a warning if tensor parallelism has to cross hosts.
std::string describe_layout(const MeshShape& shape, const std::vector<Member>& members);

}  // namespace weft::detail::process
