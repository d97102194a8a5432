#pragma once

#include <cstdlib>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "weft/mesh/tcp/socket.h"

namespace weft::detail::process {

/// This process's part in a job, as its launcher tells it.
struct Assignment {
  std::string launcher;                           ///< For messages.
  std::pair<std::string, std::string> variables;  ///< Those that gave the rank and the size, also for messages.
  int rank = 0;
  int world_size = 1;
  std::optional<int> local_rank;
  bool one_host = false;  ///< All ranks are known to be on this host.

  std::string job;  ///< The same on all ranks, and different for another job.
  int attempt = 0;  ///< Restarts so far. Only `weft launch` keeps it the same on all hosts.

  std::string master_host;  ///< May be empty, given one host or a rendezvous folder.
  int master_port = 0;      ///< 0 on one host if none was chosen. The store then has a name instead.
  bool launcher_has_store = false;
  bool store_spans_hosts = false;  ///< Rank 0 serves the store, to ranks that are known to be on other hosts too.
  std::string rendezvous_folder;
  std::vector<std::string> interfaces;  ///< The user's choice for CPU ranks. A host takes the first that it has.

  /// The GPU to use among those that this process can see: a launcher may show each rank only its own.
  int gpu(int visible_gpus, int rank_on_host) const { return local_rank.value_or(rank_on_host) % visible_gpus; }
  /// Where the job's store listens.
  Address store_address() const;
};

using Variables = std::function<const char*(const char*)>;

/// Reads the variables of `weft launch`, torchrun, Open MPI, MPICH or srun. Nothing if no launcher started this
/// process, or if it is the job's only one.
std::optional<Assignment> read_assignment(const Variables& variables = std::getenv);

/// Whether SIGKILL follows SIGTERM too soon for a save, as it does under Open MPI's mpirun.
bool launcher_kills_at_once(const Variables& variables = std::getenv);

/// The name by which a store knows its job. It includes the size, so that a host that was given another size is
/// turned away.
std::string job_name(const std::string& id, int world_size);

/// Resolves the `host` and `port` that the user gave. A job on one host stays on loopback, whatever `host` is.
Address master_address(std::string_view host, int port, bool one_host);

/// Returns an address for `host` that other hosts can reach, which is usually `host` itself. Debian resolves a host's
/// own name to loopback, though. In that case it returns this host's outward address, or throws if there are several.
std::string reachable_host(const std::string& host);

/// PyTorch's default too.
inline constexpr int kDefaultMasterPort = 29500;

}  // namespace weft::detail::process
