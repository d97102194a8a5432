#pragma once

#include <memory>

#include "weft/mesh/job.h"
#include "weft/mesh/threads/copy_engine.h"

namespace weft::detail {

struct ThreadGroup;

/// Where the ranks of one process meet. Starting a collective only registers it. Once all have started it, the ranks
/// that wait for it share out its copies and sums, which go straight between the ranks' own buffers. They also do the
/// work of peers that are still computing.
class ThreadWorld {
 public:
  /// With `spin`, for ranks that each have a core, a waiting rank polls for a moment before it sleeps.
  ThreadWorld(std::shared_ptr<Job> job, bool spin);

  /// The communicator over all the job's ranks, for `rank`'s thread.
  std::unique_ptr<Communicator> join(int rank, Device& device, CopyEngineFactory make_engine) const;

 private:
  std::shared_ptr<ThreadGroup> group_;
};

}  // namespace weft::detail
