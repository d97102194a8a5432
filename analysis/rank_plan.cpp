#include "weft/analysis/rank_plan.h"

#include <algorithm>
#include <map>

#include "weft/analysis/cuts.h"
#include "weft/nn/parameter_state.h"

namespace weft {

using namespace detail;

double RankPlan::flops() const {
  double total = 0;
  for (const auto& [name, repeats, instructions] : programs) {
    for (const Instruction& instruction : *instructions)
      total += static_cast<double>(repeats) * instruction.action.flops;
  }
  return total;
}

std::vector<CollectiveTotal> RankPlan::collectives() const {
  std::map<std::pair<uint64_t, std::string>, std::pair<int64_t, double>> sums;
  for (const auto& [name, repeats, instructions] : programs) {
    for (const Instruction& instruction : *instructions) {
      if (!instruction.starts_collective()) continue;
      const Communication& communication = *instruction.communication();
      auto& [count, bytes] = sums[{communication.axes, name_of(communication.kind)}];
      count += repeats;
      bytes += static_cast<double>(repeats) * communication.bytes;
    }
  }
  std::vector<CollectiveTotal> totals;
  totals.reserve(sums.size());
  for (const auto& [key, sum] : sums) totals.push_back({key.first, key.second, sum.first, sum.second});
  return totals;
}

RankPlan plan_rank(const MeshShape& mesh, int rank, const Workload& workload, Platform platform, Cuts* cuts) {
  const DeviceMesh dry = make_dry_mesh(mesh, rank, platform);
  dry.device().recorder().set_op_observer(cuts);
  RankPlan plan{.rank = rank};
  run_workload(workload, dry, [&](Trainer& trainer, const Batch& batch) {
    trainer.step(batch);
    plan.memory = classify_memory(trainer, batch);
    for (const Trainer::Segment& segment : trainer.segments(batch)) {
      plan.programs.push_back({segment.name, segment.repeats, segment.executable->shared_program()});
    }
    plan.allowances = guess_allowances(dry, trainer.segments(batch));
    if (cuts == nullptr) return;
    batch.for_each([&](std::string_view, const DTensor& input) { cuts->add(input.layout(), input.shape()); });
    for (const auto& [name, parameter] : trainer.model().named_parameters()) {
      cuts->add(parameter.state().master_layout(), parameter.shape());
    }
  });
  return plan;
}

}  // namespace weft
