#pragma once

#include <memory>
#include <span>
#include <vector>

// NCCL's kernels may run side by side, but nothing promises that they do: a GPU that is short of multiprocessors, or
// has an older driver, runs them one after another. So a program is right only if it can't deadlock that way. The
// double runs kernels side by side, and works out here whether running them one at a time would have deadlocked.

namespace weft::cuda_host {

/// One run of an NCCL kernel.
struct KernelRun {
  int gpu = 0;
  bool finished = false;
  std::weak_ptr<KernelRun> previous;            ///< The last to start on its GPU before it.
  std::vector<std::weak_ptr<KernelRun>> needs;  ///< Those that would have to finish first, one at a time.
};

/// It is a violation for a kernel to start beside another unless NCCL orders their launches. The result lives
/// until `finish_run`.
KernelRun& begin_run(int gpu, bool launches_are_ordered);

/// Notes that these runs exchange data, so that none can finish before all have started.
void meet(std::span<KernelRun* const> runs);

void finish_run(KernelRun& run);

}  // namespace weft::cuda_host
