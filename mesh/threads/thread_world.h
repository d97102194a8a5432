#pragma once

#include <memory>

#include "weft/mesh/job.h"
#include "weft/mesh/threads/courier.h"

namespace weft {

struct ThreadGroup;

/// Where the ranks of one process meet. A start only posts a collective. Once all have posted it, the ranks that wait
/// for it share out the copies and sums, late peers' included, straight between the ranks' own buffers.
class ThreadWorld {
 public:
  /// With `spin`, for ranks that each have a core, a waiting rank polls for a moment before it sleeps.
  ThreadWorld(std::shared_ptr<Job> job, bool spin);

  /// The communicator over all the job's ranks, for `rank`'s thread.
  std::unique_ptr<Communicator> join(int rank, Device& device, CourierFactory couriers) const;

 private:
  std::shared_ptr<ThreadGroup> group_;
};

}  // namespace weft
