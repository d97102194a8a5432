#include "weft/analysis/json.h"

#include <nlohmann/json.hpp>

#include "weft/analysis/cuts.h"
#include "weft/analysis/report.h"

namespace weft {

using namespace detail;

namespace {

using Json = nlohmann::json;

std::string dump(const Json& json, int indent) { return json.dump(indent, ' ', false, Json::error_handler_t::replace); }

Json rank_json(const Plan& plan, size_t index) {
  const RankPlan& rank = plan.recorded[index];
  const MemoryUse& memory = rank.memory;
  Json json{{"rank", rank.rank},
            {"ranks_alike", std::ranges::count(plan.recording_of, index)},
            {"peak_bytes", memory.total()},
            {"arena_bytes", memory.arena()},
            {"memory",
             {{"weights", memory.weights},
              {"gradients", memory.gradients},
              {"optimizer", memory.optimizer},
              {"inputs", memory.inputs},
              {"gathered_weights", memory.gathered_weights},
              {"unreduced_gradients", memory.unreduced_gradients},
              {"activations", memory.activations}}},
            {"flops", rank.flops()},
            {"collectives", Json::array()}};
  for (const auto& [name, bytes] : rank.allowances.parts()) json["allowances"][name] = bytes;
  for (const auto& [axes, kind, count, bytes] : rank.collectives()) {
    json["collectives"].push_back({{"over", to_string(axes_in(plan.mesh, axes))},
                                   {"kind", kind},
                                   {"count", count},
                                   {"bytes", std::llround(bytes)}});
  }
  return json;
}

void add_rates(Json& json, double seconds, const StepWork& work) {
  if (work.tokens > 0) json["tokens_per_second"] = work.tokens_per_second(seconds);
  if (work.seconds_at_peak > 0) json["mfu"] = work.mfu(seconds);
  if (work.tokens_in_run == 0) return;
  json["run_tokens"] = work.tokens_in_run;
  json["run_seconds"] = work.seconds_of_run(seconds);
}

}  // namespace

std::string detail::json_string(std::string_view text) { return dump(text, -1); }

std::string to_json(const Plan& plan, const std::optional<Estimate>& estimate, const StepWork& work) {
  Json json{{"mesh", to_string(plan.mesh)},
            {"device", plan.device == DeviceKind::cuda ? "cuda" : "cpu"},
            {"peak_bytes", plan.largest().memory.total()},
            {"allowance_bytes", plan.largest().allowance_bytes()},
            {"flops", plan.flops()},
            {"collectives_match", plan.problem.empty()}};
  if (plan.problem.empty()) {
    json["bubble_share"] = bubble_share(plan);
  } else {
    json["problem"] = plan.problem;
  }
  for (size_t i = 0; i < plan.recorded.size(); ++i) json["ranks"].push_back(rank_json(plan, i));
  if (estimate) {
    json["estimate"] = {{"step_seconds", estimate->seconds()},
                        {"compute_seconds", estimate->compute},
                        {"communication_seconds", estimate->communication},
                        {"bubble_seconds", estimate->bubble}};
    add_rates(json["estimate"], estimate->seconds(), work);
  }
  return dump(json, 2) + '\n';
}

std::string to_json(const std::vector<Candidate>& candidates, const std::string& command, const StepWork& work) {
  Json json{{"candidates", Json::array()}, {"command", command}};
  for (const auto& [choice, bytes, seconds] : candidates) {
    json["candidates"].push_back({{"mesh", to_string(choice.mesh)},
                                  {"micro_batch", choice.micro_batch},
                                  {"recompute", name_of(choice.recompute)},
                                  {"bytes_with_allowances", bytes},
                                  {"estimated_step_seconds", seconds}});
    add_rates(json["candidates"].back(), seconds, work);
  }
  return dump(json, 2) + '\n';
}

}  // namespace weft
