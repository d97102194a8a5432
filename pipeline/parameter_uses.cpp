#include "weft/pipeline/parameter_uses.h"

#include <algorithm>
#include <map>

#include "weft/dtensor/op.h"
#include "weft/nn/parameter_state.h"
#include "weft/pipeline/crossings.h"
#include "weft/runtime/scope_exit.h"

namespace weft::detail {
namespace {

struct UseFinder final : OpObserver {
  explicit UseFinder(const DeviceMesh& stages) : crossings(stages, std::nullopt) {}

  void observe_parameter(const Parameter& parameter, const DTensor& value) override {
    if (!parameter.state().stage) return;
    const auto [found, is_new] = indices.try_emplace({&parameter.state(), crossings.stage()}, uses.size());
    if (is_new) uses.push_back({parameter, crossings.stage()});
    leaves.emplace_back(found->second, value.edge());
  }

  Crossings crossings;
  std::vector<ParameterUse> uses;
  std::map<std::pair<const ParameterState*, int>, size_t> indices;
  std::vector<std::pair<size_t, Edge>> leaves;
};

}  // namespace

int ParameterUse::owner() const { return parameter.state().stage.value_or(Split{}).owner; }

std::vector<ParameterUse> find_parameter_uses(const DeviceMesh& stages, const std::function<Objective()>& forward) {
  Recorder& recorder = stages.device().recorder();
  UseFinder finder(stages);
  const ScopeExit resume([&, outer = recorder.op_observer()] { recorder.set_op_observer(outer); });
  recorder.set_op_observer(&finder);
  finder.crossings.follow(forward);
  for (const auto& [index, leaf] : finder.leaves) finder.uses[index].has_gradient |= finder.crossings.reaches(leaf);
  return std::move(finder.uses);
}

}  // namespace weft::detail
