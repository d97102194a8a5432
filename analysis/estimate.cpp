#include "weft/analysis/estimate.h"

#include <algorithm>
#include <deque>
#include <map>

#include "weft/analysis/cuts.h"
#include "weft/runtime/error.h"

namespace weft {
namespace {

/// How long single instructions take.
class Costs {
 public:
  Costs(const MeshShape& mesh, const Hardware& hardware) : mesh_(mesh), hardware_(hardware) {}

  bool overlaps() const { return hardware_.device == DeviceKind::cuda; }

  double kernel(const PlannedInstruction& instruction) const {
    double seconds = instruction.bytes / hardware_.memory_bytes_per_second;
    if (instruction.flops) {
      const FlopRates& rates = instruction.dtype == DType::bf16 ? hardware_.bf16 : hardware_.f32;
      const double rate = instruction.is_attention() ? rates.attention : rates.gemm;
      check(rate > 0, "{} has no rate for {} in {}; measure it with kernels_bench.", hardware_.name, instruction.name,
            name_of(instruction.dtype));
      seconds = std::max(seconds, *instruction.flops / rate);
    }
    return seconds + hardware_.instruction_seconds;
  }

  double collective(const PlannedInstruction& instruction) {
    const auto [known, is_new] = groups_.try_emplace(instruction.traffic->axes);
    if (is_new) known->second = link_of_group(known->first);
    check(known->second.bytes_per_second > 0, "{} has no rate for {}; measure it with collectives_bench.",
          hardware_.name, instruction.name);
    return known->second.latency + instruction.traffic->bytes / known->second.bytes_per_second;
  }

 private:
  /// The ranks that a group has on one host each bring their own share of the network.
  Link link_of_group(AxisSet axes) const {
    const int ranks = rank_count(axes_in(mesh_, axes));
    int on_first_host = 0;
    for (int rank = 0; rank < std::min(hardware_.devices_per_host, rank_count(mesh_)); ++rank) {
      if (first_along(mesh_, rank, axes) == 0) ++on_first_host;
    }
    const Link &near = hardware_.within_host, &far = hardware_.between_hosts;
    Link link = near;
    if (on_first_host < ranks)
      link = {std::min(near.bytes_per_second, on_first_host * far.bytes_per_second), far.latency};
    link.latency *= std::log2(ranks);
    return link;
  }

  const MeshShape& mesh_;
  const Hardware& hardware_;
  std::map<AxisSet, Link> groups_;
};

/// When each message that has not been received yet arrives, by sender and receiver.
using Arrivals = std::map<std::pair<int, int>, std::deque<double>>;

/// One stage's progress through one program.
class Player {
 public:
  Player(int stage, const PlannedProgram& program)
      : stage_(stage), program_(program.instructions), ends_(program_.size()) {}

  /// Goes on until it needs a message that has not been sent, and returns whether it moved.
  bool play(Costs& costs, Arrivals& arrivals) {
    const size_t from = next_;
    for (; next_ < program_.size(); ++next_) {
      const PlannedInstruction& instruction = program_[next_];
      if (instruction.message) {
        if (!pass_message(instruction, costs, arrivals)) break;
      } else if (instruction.traffic) {
        run_collective(instruction, costs);
      } else {
        spent.compute += costs.kernel(instruction);
      }
    }
    return next_ > from;
  }

  Estimate spent;

 private:
  void run_collective(const PlannedInstruction& instruction, Costs& costs) {
    if (instruction.starts_collective()) {
      ends_[next_] = stream_free_ = std::max(stream_free_, spent.seconds()) + costs.collective(instruction);
    }
    if (instruction.phase == Instruction::Phase::start && costs.overlaps()) return;
    spent.communication += std::max(0.0, ends_[instruction.start] - spent.seconds());
  }

  bool pass_message(const PlannedInstruction& instruction, Costs& costs, Arrivals& arrivals) {
    const auto [outgoing, peer] = *instruction.message;
    if (outgoing && instruction.starts_collective()) {
      arrivals[{stage_, peer}].push_back(spent.seconds() + costs.collective(instruction));
    }
    if (outgoing || instruction.phase == Instruction::Phase::start) return true;
    std::deque<double>& coming = arrivals[{peer, stage_}];
    if (coming.empty()) return false;
    spent.bubble += std::max(0.0, coming.front() - spent.seconds());
    coming.pop_front();
    return true;
  }

  int stage_;
  const std::vector<PlannedInstruction>& program_;
  std::vector<double> ends_;  ///< Of each collective, by the index of its start.
  double stream_free_ = 0;
  size_t next_ = 0;
};

}  // namespace

Estimate estimate_step(const Plan& plan, const Hardware& hardware) {
  check(plan.problem.empty(), "a step that can't run has no estimate: {}", plan.problem);
  const std::vector<const RankPlan*> stages = plan.stages();
  Costs costs(plan.mesh, hardware);
  Estimate step;
  for (size_t program = 0; program < stages[0]->programs.size(); ++program) {
    std::vector<Player> players;
    players.reserve(stages.size());
    for (const RankPlan* stage : stages) players.emplace_back(std::ssize(players), stage->programs.at(program));
    Arrivals arrivals;
    for (bool moved = true; std::exchange(moved, false);) {
      for (Player& player : players) moved |= player.play(costs, arrivals);
    }

    double end = 0, busiest = 0;
    for (const Player& player : players) {
      end = std::max(end, player.spent.seconds());
      busiest = std::max(busiest, player.spent.compute + player.spent.communication);
    }
    const auto repeats = static_cast<double>(stages[0]->programs[program].repeats);
    const double weight = repeats / static_cast<double>(stages.size());
    for (const Player& player : players) {
      step.compute += weight * player.spent.compute;
      step.communication += weight * player.spent.communication;
      step.bubble += weight * (player.spent.bubble + end - player.spent.seconds());
    }
    step.busiest_stage += repeats * busiest;
  }
  return step;
}

double bubble_share(const Plan& plan) {
  const Estimate estimate = estimate_step(plan, {.f32 = {1, 1}, .bf16 = {1, 1}});
  return estimate.bubble > 0 ? estimate.bubble / estimate.seconds() : 0;
}

}  // namespace weft
