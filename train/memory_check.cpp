#include "weft/train/memory_check.h"

#include <algorithm>
#include <map>

#include "weft/mesh/host_exchange.h"
#include "weft/nn/parameter_state.h"
#include "weft/runtime/bytes.h"
#include "weft/runtime/error.h"

namespace weft {

std::optional<MemoryShortfall> find_shortfall(const DeviceMesh& mesh, size_t bytes) {
  struct Claim {
    size_t memory, needed, free;
  };
  Device& device = mesh.device();
  const DeviceMesh whole = mesh.root();
  const Claim own{std::hash<std::string>()(device.memory_name()), bytes, device.free_bytes()};
  const std::vector<Claim> claims = all_gather_values(whole, own, "the check of memory");

  std::map<size_t, MemoryShortfall> memories;
  for (int rank = 0; rank < whole.size(); ++rank) {
    const Claim& claim = claims[rank];
    MemoryShortfall& memory =
        memories.try_emplace(claim.memory, MemoryShortfall{device.kind(), rank, 0, 0, SIZE_MAX}).first->second;
    ++memory.ranks;
    memory.needed += claim.needed;
    memory.free = std::min(memory.free, claim.free);
  }
  std::optional<MemoryShortfall> worst;
  for (const auto& [name, memory] : memories) {
    if (memory.needed <= memory.free) continue;
    if (!worst || memory.needed - memory.free > worst->needed - worst->free) worst = memory;
  }
  return worst;
}

std::string describe(const MemoryShortfall& shortfall, std::string_view what) {
  const auto& [device, first_rank, ranks, needed, free] = shortfall;
  return fmt::format("out of memory: {} needs {} on the {} of rank {}{}, and {} is free.", what, format_bytes(needed),
                     device == DeviceKind::cuda ? "GPU" : "host", first_rank,
                     ranks > 1 ? fmt::format(", for the {} ranks that share it", ranks) : "", format_bytes(free));
}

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

void check_arena_fits(const DeviceMesh& mesh, size_t bytes, const Allowances& allowances) {
  if (const auto shortfall = find_shortfall(mesh, bytes, allowances)) {
    fail("{} Lower the micro-batch, recompute the blocks, or use tensor parallel; plan_step tells what each needs.",
         describe(*shortfall, "the arena for the step's activations, with the libraries' memory,"));
  }
}

std::optional<MemoryShortfall> find_shortfall(const DeviceMesh& mesh, size_t bytes, const Allowances& allowances) {
  const std::optional<MemoryShortfall> shortfall = find_shortfall(mesh, bytes + allowances.workspace + allowances.nccl);
  // Ranks that share a GPU are fake devices, which have no use for NCCL.
  return shortfall && shortfall->ranks > 1 ? find_shortfall(mesh, bytes + allowances.workspace) : shortfall;
}

}  // namespace weft
