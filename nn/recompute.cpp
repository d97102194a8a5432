#include "weft/nn/recompute.h"

#include "weft/runtime/recipe.h"

namespace weft {

void recompute(Module& module, Recompute what) {
  if (what == Recompute::none) return;
  // Innermost, so that FSDP's gather is an input of the recipe and happens once for both recompute and backward.
  module.add_inner_hook([what](const DTensor& input, const Module::Forward& forward) {
    Module::Outputs outputs;
    const auto recipe =
        Recipe::note(input.mesh().device().recorder(), [&] { outputs = forward(input); }, what == Recompute::cheap);
    std::vector<Tensor> keep;
    for (const DTensor& output : outputs) keep.push_back(output.to_local());
    recipe->evict(keep);
    return outputs;
  });
}

}  // namespace weft
