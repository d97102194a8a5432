#pragma once

#include "weft/launch/launch.h"
#include "weft/rpc/worker.h"

namespace weft::rpc {

/// Some workers that do the same job.
struct Role {
  /// One worker, called `name`.
  Role(std::string name) : name(std::move(name)) {}
  /// Workers called "actor0", "actor1" and so on.
  Role(std::string name, int count) : name(std::move(name)), count(count) {}
  /// The same for the ranks of a mesh, on which they can use FSDP, DDP or tensor parallelism among themselves.
  Role(std::string name, MeshShape mesh) : name(std::move(name)), count(rank_count(mesh)), mesh(std::move(mesh)) {}

  /// The same role with its workers' tensors in host memory, whatever the job's device. It must have no mesh.
  Role on_cpu() const {
    Role role = *this;
    role.cpu = true;
    return role;
  }

  std::string name;
  std::optional<int> count;
  MeshShape mesh;
  bool cpu = false;
};

struct Options {
  /// Its timeout bounds the start, the roles' collectives, and how long a paused process may stay silent.
  LaunchOptions launch;
  Seconds timeout = std::chrono::minutes(1);  ///< Of a call that doesn't give its own.
  /// The most that the arguments of a call, or its result, may take up. Each tensor counts 2 KiB beside its elements.
  size_t max_message_bytes = size_t{4} << 30;
};

/// Calls `body` once for each worker, on a rank of its own, as `weft::launch` does: ranks are threads, or processes if
/// a launcher has started them. Only the `functions` can be called. A worker whose `body` has returned goes on serving
/// them until all have returned and no call is left. An exception that leaves a `body` ends all the workers.
void launch(const std::vector<Role>& roles, const std::vector<AnyFunction>& functions, const Options& options,
            const std::function<void(Worker&)>& body);

inline void launch(const std::vector<Role>& roles, const std::vector<AnyFunction>& functions,
                   const std::function<void(Worker&)>& body) {
  launch(roles, functions, {}, body);
}

namespace detail {

/// `functions`, and those that the library itself calls.
std::vector<AnyFunction> with_built_in(std::vector<AnyFunction> functions);

}  // namespace detail

}  // namespace weft::rpc
