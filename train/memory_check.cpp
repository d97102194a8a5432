#include "weft/train/memory_check.h"

#include "weft/mesh/shortfall.h"
#include "weft/nn/parameter_state.h"
#include "weft/runtime/error.h"

namespace weft {

void check_state_fits(const Module& model, const DeviceMesh& mesh, const UpdateRule& rule, DType dtype) {
  constexpr int64_t kFloat = size_of(DType::f32);
  const int64_t moments = std::ssize(moment_names(rule));
  int64_t bytes = 0;
  for (const auto& [name, parameter] : model.named_parameters()) {
    const ParameterState& state = parameter.state();
    int64_t each = state.frozen ? 0 : moments * kFloat;
    if (!state.materialized()) each += (state.frozen ? 1 : 2) * kFloat + (dtype == DType::f32 ? 0 : size_of(dtype));
    bytes += each * slab_size(state.master_layout().local_shape(mesh, state.shape));
  }
  if (const auto shortfall = find_shortfall(mesh, bytes)) {
    fail(
        "{} Shard the model over more devices, with fully_shard, parallelize_module or split_stages; plan_step "
        "tells what any mesh needs.",
        describe(*shortfall, "the state of the model and its optimizer"));
  }
}

void check_arena_fits(const DeviceMesh& mesh, size_t bytes) {
  if (const auto shortfall = find_shortfall(mesh, bytes)) {
    fail("{} Lower the micro-batch, recompute the blocks, or use tensor parallel; plan_step tells what each needs.",
         describe(*shortfall, "the arena for the step's activations"));
  }
}

}  // namespace weft
