#include "weft/cli/memory_check.h"

#include <algorithm>
#include <bit>

#include "weft/cli/plan_command.h"
#include "weft/mesh/axis_roles.h"
#include "weft/mesh/host_exchange.h"
#include "weft/runtime/bytes.h"
#include "weft/runtime/error.h"
#include "weft/train/memory_check.h"

namespace weft::cli {

using namespace detail;

namespace {

constexpr size_t kMostAdvisedRanks = 1024;

std::string list_options(const std::vector<Candidate>& candidates) {
  constexpr size_t kMostShown = 3;
  std::string text;
  for (const auto& [choice, bytes, seconds] : std::span(candidates).first(std::min(kMostShown, candidates.size()))) {
    text += fmt::format("\n  {}    ({} for each rank)", options_for(choice), format_bytes(bytes));
  }
  return text;
}

/// Tries the same mesh, then the same devices, then more of them.
std::string advise(const RunSetup& setup, const MemoryShortfall& shortfall, const MemoryUse& memory) {
  // The rates only put the options in order.
  Hardware hardware = *hardware_preset("h100");
  hardware.device = shortfall.device;
  hardware.memory_bytes = std::max<size_t>(shortfall.free / shortfall.ranks, 1);
  const auto workloads = dry_workloads(setup);
  const auto find = [&](const std::vector<MeshShape>& meshes) {
    return search(workloads, meshes, setup.options.batch, hardware);
  };

  const int ranks = rank_count(setup.mesh);
  std::vector<Candidate> found = find({setup.mesh});
  if (found.empty()) found = find(list_meshes(ranks, hardware.devices_per_host));
  if (!found.empty()) return "These options would fit:" + list_options(found);

  // More ranks share only the state, so a few doublings past what that alone needs settle it.
  const size_t least = ranks * std::max<size_t>(2, std::bit_ceil(memory.state() / hardware.memory_bytes + 1));
  for (size_t more = least; more <= std::min<size_t>(8 * least, kMostAdvisedRanks); more *= 2) {
    MeshShape mesh = setup.mesh;
    std::ranges::find(mesh, kShardAxis, &MeshAxis::name)->size *= static_cast<int>(more / ranks);
    if (found = find({mesh}); found.empty()) continue;
    return fmt::format("No mesh of {} rank{} fits. With {} that each have {} free, on more {}, these would:{}", ranks,
                       ranks > 1 ? "s" : "", more, format_bytes(hardware.memory_bytes),
                       shortfall.device == DeviceKind::cuda ? "GPUs" : "hosts", list_options(found));
  }
  return "No mesh of these ranks fits, even one sequence at a time with --recompute block. Use a shorter --seq, a "
         "smaller model or more devices; `weft plan --devices N` lists what fits on N.";
}

}  // namespace

void check_run_fits(const RunSetup& setup, const DeviceMesh& mesh) {
  const Workload workload = dry_workloads(setup)(choice_of(setup));
  const RankPlan plan = plan_rank(mesh.shape(), mesh.rank(), workload, Platform::of(mesh));
  const std::optional<MemoryShortfall> shortfall = find_shortfall(mesh, plan.memory.total(), plan.allowances);
  if (!shortfall) return;
  const std::string advice = mesh.rank() == shortfall->first_rank ? advise(setup, *shortfall, plan.memory) : "";
  fail("{} {}", describe(*shortfall, "the run"),
       all_gather_text(mesh, advice, "what would fit")[shortfall->first_rank]);
}

}  // namespace weft::cli
