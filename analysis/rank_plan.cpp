#include "weft/analysis/rank_plan.h"

#include <algorithm>
#include <map>

#include "weft/analysis/arena_trace.h"
#include "weft/analysis/cuts.h"
#include "weft/mesh/coordinates.h"
#include "weft/nn/micro_batch_schedule.h"
#include "weft/nn/parameter_state.h"
#include "weft/train/micro_batches.h"

namespace weft {

using namespace detail;

namespace {

/// A pipeline is full after one micro-batch for each stage. With so many more, its middle has a stretch that neither
/// the first micro-batch, which writes the gradients, nor the last, which may be short, has any bearing on.
constexpr int64_t kSteadyMicroBatches = 4;

struct RecordedStep {
  RankPlan plan;
  ArenaTrace trace;  ///< Of the pipeline's program, if micro-batches were left out of it.
};

/// 0 for a model that has no pipeline.
int64_t count_stages(const Trainer& trainer, const MeshShape& mesh) {
  const MicroBatchSchedule* schedule = trainer.model().schedule();
  return schedule != nullptr ? rank_count(axes_in(mesh, schedule->stage_axes())) : 0;
}

/// Given `beyond_stages`, a pipeline that is much longer gets only so many micro-batches more than it has stages.
RecordedStep record_step(const MeshShape& mesh, int rank, const Workload& workload, Platform platform, Cuts* cuts,
                         std::optional<int64_t> beyond_stages) {
  const DeviceMesh dry = make_dry_mesh(mesh, rank, platform);
  dry.device().recorder().set_op_observer(cuts);
  RecordedStep step{{.rank = rank}};
  RankPlan& plan = step.plan;
  run_workload(workload, dry, [&](Trainer& trainer, const Batch& whole) {
    Batch batch = whole;
    const size_t bytes_before = dry.device().allocated_bytes();
    const int64_t stages = count_stages(trainer, mesh);
    if (beyond_stages && stages > 0 && trainer.micro_batch() > 0 && is_by_sample(whole)) {
      const std::vector<int64_t> sizes = trainer.micro_batches(whole);
      if (std::ssize(sizes) > 2 * (stages + kSteadyMicroBatches + 1)) {
        plan.micro_batches_left_out = std::ssize(sizes) - stages - *beyond_stages;
        batch = batch_like(whole, whole.samples() - plan.micro_batches_left_out * sizes[0]);
      }
    }
    const size_t bytes_of_short_batch = dry.device().allocated_bytes() - bytes_before;

    trainer.step(batch);
    plan.roles = trainer.optimizer().roles();
    plan.memory = classify_memory(trainer, batch);
    plan.memory.inputs -= bytes_of_short_batch;
    const std::vector<Trainer::Segment>& segments = trainer.segments(batch);
    for (const Trainer::Segment& segment : segments) {
      plan.programs.push_back({segment.name, segment.repeats, segment.executable->shared_program()});
    }
    plan.allowances = guess_allowances(dry, segments);
    if (plan.micro_batches_left_out > 0) step.trace = ArenaTrace(*segments[0].executable);
    if (cuts == nullptr) return;
    whole.for_each([&](std::string_view, const DTensor& input) { cuts->add(input.layout(), input.shape()); });
    for (const auto& [name, parameter] : trainer.model().named_parameters()) {
      cuts->add(parameter.state().master_layout(), parameter.shape());
    }
  });
  return step;
}

/// Programs whose instructions add up to those of the whole step. Some may have to be taken away, by negative repeats.
std::vector<PlannedProgram> terms_of(const RankPlan& plan) {
  std::vector<PlannedProgram> terms;
  for (PlannedProgram program : plan.programs) {
    program.repeats *= 1 + plan.micro_batches_left_out;
    terms.push_back(std::move(program));
  }
  for (PlannedProgram program : plan.shorter_programs) {
    program.repeats *= -plan.micro_batches_left_out;
    terms.push_back(std::move(program));
  }
  return terms;
}

}  // namespace

double RankPlan::flops() const {
  double total = 0;
  for (const auto& [name, repeats, instructions] : terms_of(*this)) {
    for (const Instruction& instruction : *instructions)
      total += static_cast<double>(repeats) * instruction.action.flops;
  }
  return total;
}

std::vector<CollectiveTotal> RankPlan::collectives() const {
  std::map<std::pair<uint64_t, std::string>, std::pair<int64_t, double>> sums;
  for (const auto& [name, repeats, instructions] : terms_of(*this)) {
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

RankPlan plan_rank_in_full(const MeshShape& mesh, int rank, const Workload& workload, Platform platform, Cuts* cuts) {
  return record_step(mesh, rank, workload, platform, cuts, std::nullopt).plan;
}

RankPlan plan_rank(const MeshShape& mesh, int rank, const Workload& workload, Platform platform, Cuts* cuts) {
  RecordedStep longer = record_step(mesh, rank, workload, platform, cuts, kSteadyMicroBatches + 1);
  RankPlan& plan = longer.plan;
  const int64_t more = plan.micro_batches_left_out;
  if (more == 0) return plan;

  const RecordedStep shorter = record_step(mesh, rank, workload, platform, nullptr, kSteadyMicroBatches);
  const std::optional<size_t> arena = longer.trace.extended_bytes(shorter.trace, more);
  // GPipe, for one, holds every micro-batch's activations at once, and so has no steady state.
  if (!arena) return plan_rank_in_full(mesh, rank, workload, platform, cuts);
  plan.shorter_programs = shorter.plan.programs;
  plan.memory.activations += std::max(*arena, plan.memory.arena()) - plan.memory.arena();
  plan.memory.inputs += more * (plan.memory.inputs - shorter.plan.memory.inputs);
  return plan;
}

}  // namespace weft
