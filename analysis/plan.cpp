#include "weft/analysis/plan.h"

#include <algorithm>
#include <bit>
#include <map>
#include <numeric>
#include <set>

#include "weft/analysis/cuts.h"
#include "weft/mesh/agreement.h"
#include "weft/pipeline/deadlock.h"
#include "weft/runtime/error.h"

namespace weft {
namespace {

/// For each group that the rank belongs to, by its axes, a line for each collective.
std::map<uint64_t, std::string> lists_by_group(const RankPlan& plan) {
  std::map<uint64_t, std::string> lists;
  for (const auto& [name, repeats, instructions] : plan.programs) {
    const std::string times = repeats > 1 ? fmt::format(", {} times", repeats) : "";
    for (const PlannedInstruction& instruction : instructions) {
      if (instruction.signature.empty()) continue;
      lists[instruction.traffic->axes] += fmt::format("{} in {}{}\n", instruction.signature, name, times);
    }
  }
  return lists;
}

/// Compares each rank with the first of each of its groups.
std::string find_mismatch(const Plan& plan) {
  std::vector<std::map<uint64_t, std::string>> lists;
  std::set<uint64_t> groups;
  for (const RankPlan& rank : plan.recorded) {
    for (const auto& [axes, list] : lists.emplace_back(lists_by_group(rank))) groups.insert(axes);
  }
  for (const uint64_t axes : groups) {
    std::set<std::pair<size_t, size_t>> compared;
    for (int rank = 0; rank < std::ssize(plan.recording_of); ++rank) {
      const int first = first_along(plan.mesh, rank, axes);
      const size_t a = plan.recording_of[first], b = plan.recording_of[rank];
      if (!compared.emplace(a, b).second || lists[a][axes] == lists[b][axes]) continue;
      return describe_difference("the collectives over " + to_string(axes_in(plan.mesh, axes)), first, lists[a][axes],
                                 rank, lists[b][axes]);
    }
  }
  return {};
}

/// The sends and receives, with one empty instruction for all that lies between two of them.
Program messages_of(const RankPlan& plan) {
  Program messages(1);
  for (const PlannedProgram& program : plan.programs) {
    for (const PlannedInstruction& planned : program.instructions) {
      if (!planned.message && !messages.back().action.message) continue;
      const View payload{.rows = 1, .cols = static_cast<int64_t>(planned.bytes) / 2, .dtype = DType::bf16};
      messages.push_back({.action = {.message = planned.message}, .uses = {{.view = payload}}, .phase = planned.phase});
    }
  }
  return messages;
}

std::optional<int> pipeline_axis(const Plan& plan) {
  for (const PlannedProgram& program : plan.recorded[0].programs) {
    for (const PlannedInstruction& instruction : program.instructions) {
      if (instruction.message) return std::countr_zero(instruction.traffic->axes);
    }
  }
  return std::nullopt;
}

std::vector<const RankPlan*> along(const Plan& plan, int axis, int rank) {
  std::vector<int> coordinates = coordinates_of(plan.mesh, rank);
  std::vector<const RankPlan*> ranks;
  for (int& place = coordinates[axis] = 0; place < plan.mesh[axis].size; ++place) {
    ranks.push_back(&plan[rank_at(plan.mesh, coordinates)]);
  }
  return ranks;
}

std::string find_deadlock(const Plan& plan) try {
  const std::optional<int> axis = pipeline_axis(plan);
  std::set<std::vector<const RankPlan*>> pipelines;
  for (int rank = 0; axis && rank < std::ssize(plan.recording_of); ++rank) pipelines.insert(along(plan, *axis, rank));
  for (const std::vector<const RankPlan*>& stages : pipelines) {
    std::deque<Program> programs;
    std::vector<const Program*> pointers;
    pointers.reserve(stages.size());
    for (const RankPlan* stage : stages) pointers.push_back(&programs.emplace_back(messages_of(*stage)));
    check_no_deadlock(pointers);
  }
  return {};
} catch (const Error& error) {
  return error.what();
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

std::vector<const RankPlan*> Plan::stages(int rank) const {
  const std::optional<int> axis = pipeline_axis(*this);
  return axis ? along(*this, *axis, rank) : std::vector{&(*this)[rank]};
}

Plan plan_step(const MeshShape& mesh, const Workload& workload, const PlanOptions& options) {
  Plan plan{mesh, options.platform.device};
  Cuts cuts;
  plan.recorded.push_back(plan_rank(mesh, 0, workload, options.platform, &cuts));
  std::vector<int> firsts = cuts.first_alike(mesh);
  if (options.every_rank) std::iota(firsts.begin(), firsts.end(), 0);

  plan.recording_of.resize(firsts.size());
  for (int rank = 1; rank < std::ssize(firsts); ++rank) {
    if (firsts[rank] == rank) plan.recorded.push_back(plan_rank(mesh, rank, workload, options.platform));
    plan.recording_of[rank] = firsts[rank] == rank ? plan.recorded.size() - 1 : plan.recording_of[firsts[rank]];
  }
  plan.problem = find_mismatch(plan);
  if (plan.problem.empty()) plan.problem = find_deadlock(plan);
  return plan;
}

}  // namespace weft
