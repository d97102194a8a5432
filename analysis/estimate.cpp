#include "weft/analysis/estimate.h"

#include <algorithm>
#include <deque>
#include <map>
#include <unordered_map>

#include "weft/mesh/coordinates.h"
#include "weft/runtime/error.h"

namespace weft {

using namespace detail;

namespace {

/// How long single instructions take.
class Costs {
 public:
  Costs(const MeshShape& mesh, const Hardware& hardware) : mesh_(mesh), hardware_(hardware) {}

  bool overlaps() const { return hardware_.device == DeviceKind::cuda; }

  double kernel(const Instruction& instruction) const {
    const Action& action = instruction.action;
    double seconds = instruction.bytes() / hardware_.memory_bytes_per_second;
    if (instruction.is_product()) {
      const DType dtype = instruction.uses[0].view.dtype;
      const FlopRates& rates = dtype == DType::bf16 ? hardware_.bf16 : hardware_.f32;
      const double rate = action.kind == InstructionKind::attention ? rates.attention : rates.gemm;
      check(rate > 0, "{} has no rate for {} in {}; measure it with kernels_bench.", hardware_.name, action.name,
            name_of(dtype));
      // The instructions for 8 bits do twice the work of those for bf16, and rounding the operands takes some of that.
      constexpr double kGainOf8Bits = 1.6;
      seconds = std::max(seconds, action.flops / (action.quantized ? kGainOf8Bits * rate : rate));
    }
    return seconds + hardware_.instruction_seconds;
  }

  double collective(const Instruction& instruction) {
    const Route& route = route_of(instruction);
    const Communication& communication = *instruction.communication();
    const double rate = communication.kind == CollectiveKind::all_to_all ? route.exchange_rate : route.ring_rate;
    check(rate > 0, "{} has no rate for {}; measure it with collectives_bench.", hardware_.name,
          instruction.action.name);
    return route.latency + communication.bytes / rate;
  }

  /// Whether a collective's slowest link is the network between hosts.
  bool crosses_hosts(const Instruction& instruction) { return route_of(instruction).crosses_hosts; }

 private:
  struct Route {
    double ring_rate = 0;      ///< In bytes a second that one rank sends.
    double exchange_rate = 0;  ///< The same, in an all-to-all.
    double latency = 0;
    bool crosses_hosts = false;
  };

  const Route& route_of(const Instruction& instruction) {
    const auto [known, is_new] = groups_.try_emplace(instruction.communication()->axes);
    if (is_new) known->second = route_of_group(known->first);
    return known->second;
  }

  /// A ring leaves a host once, so it can use the network of all the ranks that its group has there. In an all-to-all,
  /// each rank has only its own share of the network, for all that it sends to other hosts.
  Route route_of_group(AxisSet axes) const {
    const int ranks = rank_count(axes_in(mesh_, axes));
    int on_first_host = 0;
    for (int rank = 0; rank < std::min(hardware_.devices_per_host, rank_count(mesh_)); ++rank) {
      if (first_along(mesh_, rank, axes) == 0) ++on_first_host;
    }
    const Link &near = hardware_.within_host, &far = hardware_.between_hosts;
    const double hops = std::log2(ranks), own = near.bytes_per_second;
    if (on_first_host >= ranks) return {own, own, near.latency * hops};
    const double far_share = static_cast<double>(ranks - on_first_host) / (ranks - 1);
    return {.ring_rate = std::min(own, on_first_host * far.bytes_per_second),
            .exchange_rate = std::min(own, far.bytes_per_second / far_share),
            .latency = far.latency * hops,
            .crosses_hosts = true};
  }

  const MeshShape& mesh_;
  const Hardware& hardware_;
  std::map<AxisSet, Route> groups_;
};

/// When each message that has not been received yet arrives, by sender and receiver.
using Arrivals = std::map<std::pair<int, int>, std::deque<double>>;

/// One stage's progress through one program.
class Player {
 public:
  Player(int rank, const Program& program) : rank_(rank), program_(program) {}

  /// Goes on until it needs a message that has not been sent, and returns whether it moved. Without `arrivals`, it
  /// never waits for one.
  bool play(Costs& costs, Arrivals* arrivals) {
    const size_t from = next_;
    for (; next_ < program_.size(); ++next_) {
      const Instruction& instruction = program_[next_];
      if (instruction.is_point_to_point()) {
        if (arrivals != nullptr && !pass_message(instruction, costs, *arrivals)) break;
      } else if (instruction.asynchronous()) {
        run_collective(instruction, costs);
      } else {
        spent.compute += costs.kernel(instruction);
      }
    }
    return next_ > from;
  }

  Estimate spent;

 private:
  /// Each communicator has a stream of its own, and a second for its reduce-scatters, but streams that use the same
  /// kind of link take turns on it. NCCL launches collectives in the order they were issued, so none is launched before
  /// an earlier one has been.
  void run_collective(const Instruction& instruction, Costs& costs) {
    if (instruction.starts_collective()) {
      double& link_free = link_free_[costs.overlaps() && costs.crosses_hosts(instruction) ? 1 : 0];
      const Communication& communication = *instruction.communication();
      double& stream_free =
          stream_free_[{communication.communicator, communication.kind == CollectiveKind::reduce_scatter}];
      last_launch_ = std::max({last_launch_, stream_free, spent.seconds()});
      ends_[instruction.id] = stream_free = link_free =
          std::max(link_free, last_launch_) + costs.collective(instruction);
    }
    if (instruction.phase == Instruction::Phase::start && costs.overlaps()) return;
    spent.communication += std::max(0.0, ends_.at(instruction.id) - spent.seconds());
  }

  bool pass_message(const Instruction& instruction, Costs& costs, Arrivals& arrivals) {
    const bool outgoing = instruction.communication()->kind == CollectiveKind::send;
    const int peer = rank_ + instruction.communication()->peer_offset;
    if (outgoing && instruction.starts_collective()) {
      arrivals[{rank_, peer}].push_back(spent.seconds() + costs.collective(instruction));
    }
    if (outgoing || instruction.phase == Instruction::Phase::start) return true;
    std::deque<double>& coming = arrivals[{peer, rank_}];
    if (coming.empty()) return false;
    spent.bubble += std::max(0.0, coming.front() - spent.seconds());
    coming.pop_front();
    return true;
  }

  int rank_;
  const Program& program_;
  std::unordered_map<uint64_t, double> ends_;                   ///< Of each collective, by its id.
  std::map<std::pair<const void*, bool>, double> stream_free_;  ///< By communicator, and whether for reduce-scatters.
  double link_free_[2] = {};                                    ///< Within a host, and between hosts.
  double last_launch_ = 0;
  size_t next_ = 0;
};

Estimate play_stages(const Plan& plan, std::vector<PlannedProgram> RankPlan::* programs, const Hardware& hardware) {
  const std::vector<const RankPlan*> stages = plan.stages();
  Costs costs(plan.mesh, hardware);
  Estimate step;
  for (size_t program = 0; program < (stages[0]->*programs).size(); ++program) {
    std::vector<Player> players;
    players.reserve(stages.size());
    for (const int rank : plan.stage_ranks())
      players.emplace_back(rank, *(plan[rank].*programs).at(program).instructions);
    Arrivals arrivals;
    for (bool moved = true; std::exchange(moved, false);) {
      for (Player& player : players) moved |= player.play(costs, &arrivals);
    }

    double end = 0;
    for (const Player& player : players) {
      end = std::max(end, player.spent.seconds());
    }
    const auto repeats = static_cast<double>((stages[0]->*programs)[program].repeats);
    const double weight = repeats / static_cast<double>(stages.size());
    for (const Player& player : players) {
      step.compute += weight * player.spent.compute;
      step.communication += weight * player.spent.communication;
      step.bubble += weight * (player.spent.bubble + end - player.spent.seconds());
    }
  }
  return step;
}

}  // namespace

Estimate estimate_step(const Plan& plan, const Hardware& hardware) {
  check(plan.problem.empty(), "a step that can't run has no estimate: {}", plan.problem);
  Estimate step = play_stages(plan, &RankPlan::programs, hardware);
  const Estimate shorter = play_stages(plan, &RankPlan::shorter_programs, hardware);
  for (const auto part : {&Estimate::compute, &Estimate::communication, &Estimate::bubble}) {
    const double each = std::max(0.0, step.*part - shorter.*part);
    step.*part += static_cast<double>(plan[0].micro_batches_left_out) * each;
  }
  return step;
}

double detail::busy_seconds(const MeshShape& mesh, const RankPlan& rank, const Hardware& hardware) {
  Costs costs(mesh, hardware);
  double seconds = 0;
  for (const auto& [name, repeats, instructions] : rank.programs) {
    Player player(rank.rank, *instructions);
    player.play(costs, nullptr);
    seconds += static_cast<double>(repeats) * player.spent.seconds();
  }
  return seconds;
}

double bubble_share(const Plan& plan) {
  const Estimate estimate = estimate_step(plan, {.f32 = {1, 1}, .bf16 = {1, 1}});
  return estimate.bubble > 0 ? estimate.bubble / estimate.seconds() : 0;
}

}  // namespace weft
