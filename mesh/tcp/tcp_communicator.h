#pragma once

#include <memory>
#include <vector>

#include "weft/mesh/job.h"
#include "weft/mesh/tcp/descriptor.h"

namespace weft::detail::process {

/// The communicator over all the ranks of `job`, for CPU ranks in separate processes. `sockets` come from
/// `connect_peers`. Sums have the same bits as they have between threads.
std::unique_ptr<Communicator> make_tcp_communicator(Device& device, const std::shared_ptr<Job>& job, int rank,
                                                    std::vector<Descriptor> sockets);

}  // namespace weft::detail::process
