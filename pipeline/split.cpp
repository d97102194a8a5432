#include "weft/pipeline/split.h"

#include <algorithm>
#include <map>

#include "weft/nn/experts.h"
#include "weft/nn/parameter_state.h"
#include "weft/pipeline/balance.h"
#include "weft/pipeline/crossings.h"
#include "weft/pipeline/schedule.h"
#include "weft/runtime/error.h"

namespace weft {

using namespace detail;

namespace {

using Modules = std::vector<Named<Module*>>;

double count_weights(const Module& module) {
  double weights = 0;
  for (const Parameter& parameter : module.own_parameters()) weights += static_cast<double>(product(parameter.shape()));
  return weights;
}

/// Matrix work goes with the number of weights that a token meets. A table is only looked up, and most experts are
/// passed over, but all of them have to be updated.
double cost_of(const Module& module) {
  constexpr double kUpdateShare = 1.0 / 16;
  double cost = count_weights(module);
  if (dynamic_cast<const Embedding*>(&module) || dynamic_cast<const Experts*>(&module)) return cost * kUpdateShare;
  if (const auto* mixture = dynamic_cast<const MixtureOfExperts*>(&module)) {
    const ExpertOptions& options = mixture->options;
    cost += count_weights(mixture->experts) * static_cast<double>(options.top_k) / static_cast<double>(options.experts);
  }
  return cost;
}

/// As indices into `modules`, like those of `named_cuts`.
std::vector<size_t> balanced_cuts(const Modules& modules, const std::string& pattern, size_t stages) {
  std::vector<size_t> blocks;
  std::vector<double> costs(1);
  for (size_t i = 0; i < modules.size(); ++i) {
    if (i > 0 && path_matches(pattern, modules[i].name)) blocks.push_back(i);
    costs.resize(std::max<size_t>(blocks.size(), 1));
    costs.back() += cost_of(*modules[i].item);
  }
  check(blocks.size() >= stages,
        "split_stages: {} stages need at least as many blocks, but \"{}\" matches {}; use fewer stages.", stages,
        pattern, blocks.size());
  std::vector<size_t> cuts;
  for (const size_t first : balance(costs, stages)) {
    if (first > 0) cuts.push_back(blocks[first]);
  }
  return cuts;
}

std::vector<size_t> named_cuts(const Modules& modules, const std::vector<std::string>& paths, size_t stages) {
  check(paths.size() + 1 == stages, "split_stages: {} stages need {} cuts, but got {}.", stages, stages - 1,
        paths.size());
  std::vector<size_t> cuts;
  for (const std::string& path : paths) {
    const size_t index = std::ranges::find(modules, path, &Named<Module*>::name) - modules.begin();
    check(index > 0 && index < modules.size(), "split_stages: the cut \"{}\" is no module of this model.", path);
    check(std::ranges::count(cuts, index) == 0, "split_stages: the cut \"{}\" is listed twice.", path);
    cuts.push_back(index);
  }
  return cuts;
}

/// For each module, the stage that it is taken to be in, until the model has run: that of the last cut registered
/// before it. One that has cuts inside it is in the stage that the first of those ends.
std::vector<int> likely_stages(const Modules& modules, const std::vector<size_t>& cuts,
                               const std::map<size_t, int>& holders) {
  std::vector<int> stages(modules.size());
  for (size_t i = 0; i < modules.size(); ++i) {
    const auto cut = std::ranges::find(cuts, i);
    stages[i] = cut != cuts.end()     ? static_cast<int>(cut - cuts.begin()) + 1
                : holders.contains(i) ? holders.at(i)
                                      : stages[i - 1];
  }
  return stages;
}

/// The modules that have cuts inside them, the root among them, and the stage in which each begins.
std::map<size_t, int> holders_of_cuts(const Modules& modules, const std::vector<size_t>& cuts) {
  std::map<size_t, int> holders{{0, 0}};
  for (int stage = 0; stage < std::ssize(cuts); ++stage) {
    for (size_t i = 1; i < cuts[stage]; ++i) {
      if (modules[cuts[stage]].name.starts_with(modules[i].name + '.')) holders.emplace(i, stage);
    }
  }
  return holders;
}

void assign_parameters(const Modules& modules, const std::vector<int>& stages, const DeviceMesh& mesh) {
  for (size_t i = 0; i < modules.size(); ++i) {
    for (const Parameter& parameter : modules[i].item->own_parameters()) {
      ParameterState& state = parameter.state();
      check(!state.materialized(), "split_stages: \"{}\" has its memory already; call split_stages before materialize.",
            modules[i].name);
      state.used_here = (state.stage && state.used_here) || stages[i] == mesh.rank();
      state.stage = Split{.axis = mesh.root_axes(0)[0],
                          .owner = std::min(stages[i], state.stage ? state.stage->owner : stages[i])};
    }
  }
}

/// Makes each call of `module` move the model's code to `stage`.
void begin_stage_at(Module& module, int stage, const DeviceMesh& mesh) {
  module.add_hook([stage, mesh](const DTensor& input, const Module::Forward& forward) {
    const Recorder& recorder = mesh.device().recorder();
    Crossings* const crossings = Crossings::current(recorder);
    // Without one, the caller may only be working out shapes.
    check(crossings ? axes_of(crossings->stages()) == axes_of(mesh) : recorder.stands_in_for_weights(),
          "pipeline: a model that is split into stages runs only in the step or evaluate of a Trainer whose model is "
          "split over the same axis.");
    if (crossings) crossings->enter(stage);
    return forward(input);
  });
}

}  // namespace

void split_stages(Module& model, const DeviceMesh& mesh, const PipelineOptions& options) {
  check(mesh.ndim() == 1 && mesh.root_axes(0).size() == 1,
        "split_stages: give it one axis of the mesh, as in mesh[\"pp\"], not {}.", to_string(mesh.shape()));
  check(model.is_root() && !model.schedule(), "split_stages: call it once, on the whole model.");
  const Modules modules = model.named_modules();
  const std::vector<size_t> cuts = options.cuts.empty() && mesh.size() > 1
                                       ? balanced_cuts(modules, options.blocks, mesh.size())
                                       : named_cuts(modules, options.cuts, mesh.size());
  if (cuts.empty()) return;

  for (const auto& [name, parameter] : model.named_parameters()) {
    check(!parameter.shape().empty(), "split_stages: \"{}\" is a scalar parameter; give it the shape [1].", name);
  }

  const std::map<size_t, int> holders = holders_of_cuts(modules, cuts);
  const std::vector<int> stages = likely_stages(modules, cuts, holders);
  assign_parameters(modules, stages, mesh);
  for (size_t i = 0; i < modules.size(); ++i) {
    if (holders.contains(i) || std::ranges::count(cuts, i) > 0) begin_stage_at(*modules[i].item, stages[i], mesh);
  }
  model.set_schedule(std::make_shared<Stage>(mesh, options.schedule));
}

}  // namespace weft
