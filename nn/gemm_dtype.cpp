#include "weft/nn/gemm_dtype.h"

#include <set>

#include "weft/nn/experts.h"
#include "weft/nn/parameter_state.h"
#include "weft/runtime/error.h"

namespace weft {

void set_gemm_dtype(Module& module, GemmDType dtype, const GemmDTypeOptions& options) {
  std::vector<Parameter> weights;
  std::set<const Module*> routers;
  for (const auto& [name, child] : module.named_modules()) {
    if (const auto* mixture = dynamic_cast<const MixtureOfExperts*>(child)) {
      routers.insert(&mixture->gate);
    } else if (const auto* layer = dynamic_cast<const Linear*>(child); layer && !routers.contains(layer)) {
      weights.push_back(layer->weight);
    } else if (const auto* experts = dynamic_cast<const Experts*>(child)) {
      weights.insert(weights.end(), {experts->gate_proj, experts->up_proj, experts->down_proj});
    }
  }
  check(!weights.empty(), "set_gemm_dtype: \"{}\" has no Linear and no Experts.", module.path());
  for (const Parameter& weight : weights) {
    check(!weight.state().materialized(), "set_gemm_dtype: \"{}\" has its memory already; call it before materialize.",
          weight.state().name);
  }
  for (const Parameter& weight : weights) {
    weight.state().gemm_dtype = dtype;
    weight.state().quantizes_if_frozen = options.quantize_frozen && dtype != GemmDType::none;
  }
}

}  // namespace weft
