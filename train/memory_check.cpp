#include "weft/train/memory_check.h"

#include <algorithm>
#include <map>

#include "weft/mesh/host_exchange.h"
#include "weft/nn/parameter_state.h"
#include "weft/runtime/bytes.h"
#include "weft/runtime/error.h"
#include "weft/runtime/host.h"

namespace weft::detail {
namespace {

/// What a rank is about to take of a GPU's or a host's memory, which it names by a hash.
struct MemoryNeed {
  size_t memory, needed, free;
};

std::optional<MemoryShortfall> worst_shortfall(const DeviceMesh& whole, DeviceKind kind, const MemoryNeed& own) {
  const std::vector<MemoryNeed> claims = all_gather_values(whole, own, "the check of memory");

  std::map<size_t, MemoryShortfall> memories;
  for (int rank = 0; rank < whole.size(); ++rank) {
    const MemoryNeed& claim = claims[rank];
    MemoryShortfall& memory =
        memories.try_emplace(claim.memory, MemoryShortfall{kind, rank, 0, 0, SIZE_MAX}).first->second;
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

}  // namespace

std::optional<MemoryShortfall> find_shortfall(const DeviceMesh& mesh, size_t bytes) {
  Device& device = mesh.device();
  return worst_shortfall(mesh.root(), device.kind(),
                         {std::hash<std::string>()(device.memory_name()), bytes, device.free_bytes()});
}

std::optional<MemoryShortfall> find_host_shortfall(const DeviceMesh& mesh, size_t bytes) {
  return worst_shortfall(mesh.root(), DeviceKind::cpu,
                         {std::hash<std::string>()(host_memory_name()), bytes, available_memory()});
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
    if (!state.materialized()) each += size_of(dtype) + (state.frozen ? 0 : (dtype == DType::f32 ? 1 : 2) * kFloat);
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

}  // namespace weft::detail
