#include "weft/analysis/rank_plan.h"

#include <algorithm>
#include <map>

#include "weft/analysis/cuts.h"
#include "weft/analysis/flights.h"
#include "weft/nn/parameter_state.h"

namespace weft {
namespace {

PlannedProgram summarize(const Trainer::Segment& segment) {
  PlannedProgram program{segment.name, segment.repeats};
  program.instructions.reserve(segment.executable->program().size());
  Flights flights;
  for (const Instruction& instruction : segment.executable->program()) {
    const auto& [action, context, uses, phase] = instruction;
    double bytes = 0;
    for (const Use& use : uses) {
      const int passes = use.access == Access::accumulate ? 2 : 1;
      bytes += static_cast<double>(passes * use.view.size() * size_of(use.view.dtype));
    }
    program.instructions.push_back({.name = action.name,
                                    .scope = context.scope,
                                    .source = context.source,
                                    .phase = phase,
                                    .start = flights.start_of(instruction, program.instructions.size()),
                                    .flops = action.flops,
                                    .bytes = bytes,
                                    .dtype = uses.empty() ? DType::f32 : uses[0].view.dtype,
                                    .traffic = action.traffic,
                                    .message = action.message,
                                    .signature = phase == Instruction::Phase::wait ? "" : action.signature});
  }
  return program;
}

}  // namespace

double RankPlan::flops() const {
  double total = 0;
  for (const auto& [name, repeats, instructions] : programs) {
    for (const auto& instruction : instructions) total += static_cast<double>(repeats) * instruction.flops.value_or(0);
  }
  return total;
}

std::vector<CollectiveTotal> RankPlan::collectives() const {
  std::map<std::pair<uint64_t, std::string>, std::pair<int64_t, double>> sums;
  for (const auto& [name, repeats, instructions] : programs) {
    for (const PlannedInstruction& instruction : instructions) {
      if (!instruction.starts_collective()) continue;
      auto& [count, bytes] = sums[{instruction.traffic->axes, instruction.name.substr(0, instruction.name.find('('))}];
      count += repeats;
      bytes += static_cast<double>(repeats) * instruction.traffic->bytes;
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
    for (const Trainer::Segment& segment : trainer.segments(batch)) plan.programs.push_back(summarize(segment));
    plan.allowances = guess_allowances(dry, trainer.segments(batch));
    if (cuts == nullptr) return;
    for (const DTensor& input : {batch.tokens, batch.targets}) cuts->add(input.layout(), input.shape());
    for (const auto& [name, parameter] : trainer.model().named_parameters()) {
      cuts->add(parameter.state().master_layout(), parameter.shape());
    }
  });
  return plan;
}

}  // namespace weft
