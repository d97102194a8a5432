#pragma once

#include "weft/rpc/worker.h"

namespace weft::rpc {

namespace detail {
class Pass;
}  // namespace detail

/// The gradients that backward passes have found for remote modules. They stay with the modules' owners, apart from
/// those of all other passes, until the last copy of this handle has gone. It can be sent in a call.
struct Gradients {
  /// Makes it stand for the sum of both, as for the micro-batches of one step. The owners add them up, so a sum
  /// of any number takes the memory of one.
  Gradients& operator+=(const Gradients& other);

  auto fields() { return std::tie(parts); }

  std::vector<RRef<detail::Pass>> parts;  ///< One for each worker that the passes reached.
};

/// `weft::backward` for a tape that crosses workers: the gradient of each DTensor that came in a call, a reply or
/// `to_here` goes back to the worker that sent it. Any number of passes may run at once. Leaves and ordinary parameters
/// keep their gradients as usual, and those of remote modules are returned.
Gradients backward(Worker& worker, const std::vector<BackwardRoot>& roots);
inline Gradients backward(Worker& worker, const DTensor& loss) { return backward(worker, {BackwardRoot{loss}}); }

// These two lead between a role's mesh and a worker's own. They are differentiable, and copy nothing. Ranks that have
// copies of the same part, as those of `tp` may, get equal shares of its gradient.

/// This rank's part of `tensor`, as a tensor that it can send.
DTensor to_local(const Worker& worker, const DTensor& tensor);
/// A tensor on `mesh` whose part on this rank is `local`. See DTensor::from_local.
DTensor from_local(const DTensor& local, const DeviceMesh& mesh, const std::vector<Placement>& placements,
                   const std::optional<Shape>& shape = {});

}  // namespace weft::rpc
