#pragma once

#include <functional>
#include <string>
#include <vector>

#include "weft/mesh/job.h"
#include "weft/mesh/tcp/descriptor.h"

namespace weft::detail::process {

/// How ranks talk before they are connected: every rank gives some text, and gets everyone's in rank order.
using ShareText = std::function<std::vector<std::string>(const std::string&)>;

/// Called by every rank of `job`. Returns a TCP connection to each of the others, by rank, with none for `rank` itself.
/// It listens on `host`, a numeric address of this machine, and only until its peers have connected.
std::vector<Descriptor> connect_peers(const Job& job, int rank, const std::string& host, const ShareText& share,
                                      Deadline deadline);

}  // namespace weft::detail::process
