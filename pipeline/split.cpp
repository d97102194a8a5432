#include "weft/pipeline/split.h"

#include <algorithm>

#include "weft/nn/layers.h"
#include "weft/nn/parameter_state.h"
#include "weft/pipeline/balance.h"
#include "weft/pipeline/schedule.h"
#include "weft/runtime/error.h"

namespace weft {

using namespace detail;

namespace {

using Modules = std::vector<Named<Module*>>;

/// Matrix work goes with the number of weights. A table is only looked up, but it has to be updated.
double cost_of(const Module& module) {
  constexpr double kLookupShare = 1.0 / 16;
  double weights = 0;
  for (const Parameter& parameter : module.own_parameters()) weights += static_cast<double>(product(parameter.shape()));
  return dynamic_cast<const Embedding*>(&module) ? weights * kLookupShare : weights;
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
    check(cuts.empty() || index > cuts.back(),
          "split_stages: the cut \"{}\" is out of order; list cuts as the model runs.", path);
    cuts.push_back(index);
  }
  return cuts;
}

/// Gives each parameter to the first stage that has it, and returns those that later stages have too.
std::vector<SharedWeight> assign_parameters(const Modules& modules, const std::vector<size_t>& cuts,
                                            const DeviceMesh& mesh) {
  std::vector<SharedWeight> shared_weights;
  for (size_t i = 0; i < modules.size(); ++i) {
    const auto stage = static_cast<int>(std::ranges::upper_bound(cuts, i) - cuts.begin());
    for (const Parameter& parameter : modules[i].item->own_parameters()) {
      ParameterState& state = parameter.state();
      check(!state.materialized(), "split_stages: \"{}\" has its memory already; call split_stages before materialize.",
            modules[i].name);
      check(!state.shape.empty(), "split_stages: \"{}\" has a scalar parameter; give it the shape [1].",
            modules[i].name);
      if (!state.stage) {
        state.stage = Split{.axis = mesh.root_axes(0)[0], .owner = stage};
        state.used_here = false;
      }
      state.used_here |= stage == mesh.rank();
      state.lent |= stage != state.stage->owner;
      const SharedWeight shared{parameter, state.stage->owner, stage};
      if (shared.owner != shared.borrower && std::ranges::count(shared_weights, shared) == 0)
        shared_weights.push_back(shared);
    }
  }
  return shared_weights;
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

  const auto stage = std::make_shared<Stage>(mesh, options.schedule, assign_parameters(modules, cuts, mesh));
  int next = 0;
  for (const size_t cut : cuts) {
    modules[cut].item->add_hook([stage, next = ++next](const DTensor& input, const Module::Forward& forward) {
      return forward(stage->cross_into(next, input));
    });
  }
  model.set_schedule(stage);
}

}  // namespace weft
