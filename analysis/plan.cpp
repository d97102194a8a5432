#include "weft/analysis/plan.h"

#include <algorithm>
#include <bit>
#include <map>
#include <numeric>

#include "weft/analysis/cuts.h"
#include "weft/mesh/step_agreement.h"

namespace weft {

using namespace detail;

namespace {

std::optional<int> pipeline_axis(const Plan& plan) {
  for (const PlannedProgram& program : plan.recorded[0].programs) {
    for (const Instruction& instruction : *program.instructions) {
      if (instruction.is_point_to_point()) return std::countr_zero(instruction.communication()->axes);
    }
  }
  return std::nullopt;
}

std::string find_problem(const Plan& plan) {
  std::vector<std::string> logs;
  for (const RankPlan& rank : plan.recorded) {
    CommunicationLog log;
    for (const auto& [name, repeats, instructions] : rank.programs) log.add(*instructions, name, repeats);
    logs.push_back(log.bytes());
  }
  return find_disagreement(plan.mesh, logs, plan.recording_of);
}

}  // namespace

const RankPlan& Plan::largest() const {
  return *std::ranges::max_element(recorded, {}, [](const RankPlan& rank) { return rank.memory.total(); });
}

double Plan::flops() const {
  double total = 0;
  for (size_t i = 0; i < recorded.size(); ++i) {
    total += static_cast<double>(std::ranges::count(recording_of, i)) * recorded[i].flops();
  }
  return total;
}

std::vector<int> Plan::stage_ranks(int rank) const {
  const std::optional<int> axis = pipeline_axis(*this);
  if (!axis) return {rank};
  std::vector<int> coordinates = coordinates_of(mesh, rank), ranks;
  for (int& stage = coordinates[*axis] = 0; stage < mesh[*axis].size; ++stage)
    ranks.push_back(rank_at(mesh, coordinates));
  return ranks;
}

std::vector<const RankPlan*> Plan::stages(int rank) const {
  std::vector<const RankPlan*> plans;
  for (const int stage : stage_ranks(rank)) plans.push_back(&(*this)[stage]);
  return plans;
}

Plan plan_step(const MeshShape& mesh, const Workload& workload, const PlanOptions& options) {
  Plan plan{mesh, options.platform.device};
  Cuts cuts;
  const auto record = options.every_micro_batch ? plan_rank_in_full : plan_rank;
  plan.recorded.push_back(record(mesh, 0, workload, options.platform, &cuts));
  std::vector<int> firsts = cuts.first_alike(mesh);
  if (options.every_rank) std::iota(firsts.begin(), firsts.end(), 0);

  plan.recording_of.resize(firsts.size());
  std::map<std::pair<int, uint64_t>, int> first_in_role;
  for (int rank = 1; rank < std::ssize(firsts); ++rank) {
    // The optimizer may give different work to ranks that are otherwise alike.
    if (const int first = firsts[rank]; first != rank) {
      const std::vector<uint64_t>& roles = plan[first].roles;
      if (!roles.empty() && roles[rank] != roles[first])
        firsts[rank] = first_in_role.try_emplace({first, roles[rank]}, rank).first->second;
    }
    if (firsts[rank] == rank) plan.recorded.push_back(record(mesh, rank, workload, options.platform, nullptr));
    // Ranks' programs can be held against each other only if they are of the same micro-batches.
    if (plan.recorded.back().micro_batches_left_out != plan.recorded[0].micro_batches_left_out)
      return plan_step(mesh, workload, {options.platform, options.every_rank, /*every_micro_batch=*/true});
    plan.recording_of[rank] = firsts[rank] == rank ? plan.recorded.size() - 1 : plan.recording_of[firsts[rank]];
  }
  plan.problem = find_problem(plan);
  return plan;
}

}  // namespace weft
