#pragma once

#include <string>
#include <vector>

namespace weft::detail::process {

struct SupervisorOptions {
  std::vector<std::string> command;
  int processes = 1;  ///< On each node.
  int nodes = 1;
  int node_rank = 0;
  std::string master_address;  ///< Node 0's. Needed for several nodes.
  int master_port = 0;         ///< 0: any free port for one node, else kDefaultMasterPort.
  std::string job_id;
  int max_restarts = 0;
  double timeout_seconds = 600;  ///< For ranks to obey a signal, and for other nodes once this one is done.
};

/// Runs this node's ranks of a job, with torchrun's variables, and passes on their output and this process's signals.
/// When a rank on any node fails, it ends the rest and may start all again. Returns 0, or reports the first failure on
/// standard error and returns a status from 1 to 125. Must be called before the process has other threads.
int supervise(const SupervisorOptions& options);

}  // namespace weft::detail::process
