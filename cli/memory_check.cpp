#include "weft/cli/memory_check.h"

#include <algorithm>

#include "weft/cli/advice.h"
#include "weft/cli/plan_command.h"
#include "weft/mesh/host_exchange.h"
#include "weft/runtime/error.h"
#include "weft/train/memory_check.h"

namespace weft::cli {

using namespace detail;

void check_run_fits(const RunSetup& setup, const DeviceMesh& mesh) {
  const Workload workload = dry_workloads(setup)(choice_of(setup));
  const RankPlan plan = plan_rank(mesh.shape(), mesh.rank(), workload, Platform::of(mesh));
  const std::optional<MemoryShortfall> shortfall = find_shortfall(mesh, plan.memory.total(), plan.allowances);
  if (!shortfall) return;

  // The rates only put the options in order.
  Hardware hardware = *hardware_preset("h100");
  hardware.device = shortfall->device;
  hardware.memory_bytes = std::max<size_t>(shortfall->free / shortfall->ranks, 1);
  const std::string advice = mesh.rank() == shortfall->first_rank ? advise(setup, hardware, plan.memory) : "";
  fail("{}\n{}", describe(*shortfall, "the run"),
       all_gather_text(mesh, advice, "what would fit")[shortfall->first_rank]);
}

}  // namespace weft::cli
