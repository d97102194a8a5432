#pragma once

#include <cstdlib>
#include <functional>
#include <optional>
#include <string>

#include "weft/mesh/tcp/socket.h"

namespace weft::process {

/// This process's part in a job, as its launcher tells it.
struct Assignment {
  std::string launcher;  ///< For messages.
  int rank = 0;
  int world_size = 1;
  std::optional<int> local_rank;
  bool one_host = false;  ///< All ranks are known to be on this host.

  std::string job;  ///< The same on all ranks, and different for another job.
  int attempt = 0;  ///< Restarts so far. Only `weft launch` keeps it the same on all hosts.

  std::string master_host;  ///< May be empty, given one host or a rendezvous folder.
  int master_port = 0;      ///< 0 where the job's id is enough: on one host, if none was chosen.
  bool launcher_has_store = false;
  bool store_spans_hosts = false;  ///< Rank 0 serves the store, to ranks that are known to be on other hosts too.
  std::string rendezvous_folder;
  std::string interface;

  /// The GPU to use among those that this process can see: a launcher may show each rank only its own.
  int gpu(int visible_gpus, int rank_on_host) const { return local_rank.value_or(rank_on_host) % visible_gpus; }
  /// Where the job's store listens.
  Address store_address() const;
};

using Variables = std::function<const char*(const char*)>;

/// Reads the variables of `weft launch`, torchrun, Open MPI, MPICH or srun. Nothing if no launcher started this
/// process.
std::optional<Assignment> read_assignment(const Variables& variables = std::getenv);

/// Tells apart jobs that share an id, and hosts that disagree about the size.
std::string job_name(const std::string& id, int world_size);

/// `host` and `port` as given by the user. A job on one host stays on loopback, whatever `host` is.
Address master_address(std::string_view host, int port, bool one_host);

/// `host`, unless it is a name that this host alone takes for loopback, as Debian does its own. Then it is this host's
/// only outward address, or an error if that leaves a choice.
std::string reachable_host(const std::string& host);

/// PyTorch's default too.
inline constexpr int kDefaultMasterPort = 29500;

}  // namespace weft::process
