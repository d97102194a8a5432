#include "tests/cuda_host/nccl_order.h"

#include <algorithm>
#include <set>

#include "tests/cuda_host/machine.h"

namespace weft::cuda_host {
namespace {

/// In the order in which they started, the runs that might not have finished yet had they run one at a time.
std::vector<std::shared_ptr<KernelRun>> pending_runs;

bool depends_on(const KernelRun& run, const KernelRun& other, std::set<const KernelRun*>& seen) {
  if (&run == &other) return true;
  if (!seen.insert(&run).second) return false;
  return std::ranges::any_of(run.needs, [&](const auto& weak) {
    const auto needed = weak.lock();
    return needed && depends_on(*needed, other, seen);
  });
}

}  // namespace

KernelRun& begin_run(int gpu, bool launches_are_ordered) {
  auto run = std::make_shared<KernelRun>(KernelRun{gpu});
  for (const auto& earlier : pending_runs) {
    if (earlier->gpu != gpu) continue;
    insist(launches_are_ordered || earlier->finished,
           "two NCCL kernels ran at once on one GPU without NCCL_LAUNCH_ORDER_IMPLICIT=1, which can deadlock.");
    run->previous = earlier;
  }
  run->needs = {run->previous};
  return *pending_runs.emplace_back(std::move(run));
}

void meet(std::span<KernelRun* const> runs) {
  for (const KernelRun* partner : runs) {
    const auto ahead = partner->previous.lock();
    if (!ahead) continue;
    for (KernelRun* run : runs) {
      std::set<const KernelRun*> seen;
      insist(!depends_on(*ahead, *run, seen), "ranks issued NCCL calls in different orders, which can deadlock.");
      run->needs.push_back(ahead);
    }
  }
}

void finish_run(KernelRun& run) {
  run.finished = true;
  const auto is_over = [](const auto& pending) {
    return pending->finished && std::ranges::all_of(pending->needs, &std::weak_ptr<KernelRun>::expired);
  };
  // Dropping one run may leave another with nothing to wait for.
  while (std::erase_if(pending_runs, is_over) > 0) continue;
}

}  // namespace weft::cuda_host
