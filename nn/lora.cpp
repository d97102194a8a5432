#include "weft/nn/lora.h"

#include <cmath>

#include "weft/nn/layers.h"
#include "weft/nn/parameter_state.h"
#include "weft/runtime/error.h"

namespace weft {

using namespace detail;

namespace {

StateDict state_of_kind(const Module& model, bool adapters) {
  StateDict state;
  for (const auto& [name, parameter] : model.named_parameters()) {
    if (parameter.state().is_adapter == adapters) state[name] = parameter.master();
  }
  return state;
}

}  // namespace

double LoraOptions::scale() const {
  const auto size = static_cast<double>(rank);
  return alpha_or_default() / (rank_stabilized ? std::sqrt(size) : size);
}

void add_lora(Module& model, const std::vector<std::string>& targets, const LoraOptions& options) {
  std::vector<Named<Module*>> layers = model.named_modules();
  std::erase_if(layers, [](const auto& named) { return dynamic_cast<Linear*>(named.item) == nullptr; });
  check(!targets.empty(), "LoRA: no layers are named; \"**\" is the pattern for all of them.");
  for (const std::string& pattern : targets) {
    if (std::ranges::any_of(layers, [&](const auto& layer) { return path_matches(pattern, layer.name); })) continue;
    fail("LoRA: \"{}\" matches no linear layer. The layers are: {}.", pattern, sample_paths(layers));
  }

  for (const auto& layer : layers) {
    if (std::ranges::none_of(targets, [&](const auto& pattern) { return path_matches(pattern, layer.name); })) continue;
    dynamic_cast<Linear&>(*layer.item).add_adapter(options.rank, static_cast<float>(options.scale()));
  }
  for (const auto& [name, parameter] : model.named_parameters()) {
    if (!parameter.state().is_adapter) parameter.freeze();
  }
}

StateDict adapter_state(const Module& model) { return state_of_kind(model, /*adapters=*/true); }
StateDict base_state(const Module& model) { return state_of_kind(model, /*adapters=*/false); }

StateDict without_frozen(const Module& model, StateDict state) {
  for (const auto& [name, parameter] : model.named_parameters()) {
    if (parameter.frozen()) state.erase(name);
  }
  return state;
}

}  // namespace weft
