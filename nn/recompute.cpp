#include "weft/nn/recompute.h"

#include "weft/runtime/rematerializer.h"

namespace weft {

using namespace detail;

void recompute(Module& module, Recompute what) {
  if (what == Recompute::none) return;
  // Innermost, so that FSDP's gather is not captured, and happens once for both recompute and backward.
  module.add_inner_hook([what](const DTensor& input, const Module::Forward& forward) {
    Module::Outputs outputs;
    const auto mode = what == Recompute::cheap ? Rematerializer::Mode::cheap : Rematerializer::Mode::all;
    const auto captured =
        Rematerializer::capture(input.mesh().device().recorder(), [&] { outputs = forward(input); }, mode);
    std::vector<Tensor> keep;
    for (const DTensor& output : outputs) {
      if (output) keep.push_back(output.to_local());
    }
    captured->evict(keep);
    return outputs;
  });
}

}  // namespace weft
