#include "weft/train/memory_check.h"

#include <algorithm>
#include <cstring>
#include <map>

#include "weft/mesh/host_exchange.h"
#include "weft/nn/parameter_state.h"
#include "weft/runtime/bytes.h"
#include "weft/runtime/error.h"
#include "weft/runtime/host.h"

namespace weft::detail {
namespace {

/// What a rank is about to take of one pool of memory, which it names by a hash.
struct MemoryNeed {
  size_t pool, needed, free;
};

}  // namespace

std::optional<MemoryShortfall> find_shortfall(const DeviceMesh& mesh, DeviceKind kind, size_t bytes,
                                              const std::vector<MemoryPool>& pools) {
  std::vector<MemoryNeed> own;
  own.reserve(pools.size());
  for (const MemoryPool& pool : pools) own.push_back({std::hash<std::string>()(pool.name), bytes, pool.free});
  const std::vector<std::string> needs = all_gather_text(
      mesh.root(), {reinterpret_cast<const char*>(own.data()), own.size() * sizeof(MemoryNeed)}, "the check of memory");

  std::map<size_t, MemoryShortfall> totals;
  for (int rank = 0; rank < std::ssize(needs); ++rank) {
    for (size_t offset = 0; offset < needs[rank].size(); offset += sizeof(MemoryNeed)) {
      MemoryNeed need{};
      std::memcpy(&need, &needs[rank][offset], sizeof need);
      MemoryShortfall& total =
          totals.try_emplace(need.pool, MemoryShortfall{kind, rank, 0, 0, SIZE_MAX, offset > 0}).first->second;
      ++total.ranks;
      total.needed += need.needed;
      total.free = std::min(total.free, need.free);
    }
  }
  // The pool that leaves each of its ranks the least is the one that any remedy has to satisfy.
  std::optional<MemoryShortfall> worst;
  const auto lack = [](const MemoryShortfall& total) { return (total.needed - total.free) / total.ranks; };
  for (const auto& [name, total] : totals) {
    if (total.needed > total.free && (!worst || lack(total) > lack(*worst))) worst = total;
  }
  return worst;
}

std::optional<MemoryShortfall> find_shortfall(const DeviceMesh& mesh, size_t bytes) {
  Device& device = mesh.device();
  const std::string name = device.memory_name();
  if (name == host_memory_name()) return find_host_shortfall(mesh, bytes);
  return find_shortfall(mesh, device.kind(), bytes, {{name, device.free_bytes()}});
}

std::optional<MemoryShortfall> find_host_shortfall(const DeviceMesh& mesh, size_t bytes) {
  return find_shortfall(mesh, DeviceKind::cpu, bytes, memory_pools());
}

std::string describe(const MemoryShortfall& shortfall, std::string_view what) {
  const auto& [device, first_rank, ranks, needed, free, is_limit] = shortfall;
  return fmt::format("out of memory: {} needs {} on the {} of rank {}{}, and {} is free{}.", what, format_bytes(needed),
                     device == DeviceKind::cuda ? "GPU" : "host", first_rank,
                     ranks > 1 ? fmt::format(", for the {} ranks that share it", ranks) : "", format_bytes(free),
                     is_limit ? " under the job's limit (such as Slurm's --mem, or ulimit -v)" : "");
}

void check_state_fits(const Module& model, const DeviceMesh& mesh, const UpdateRule& rule,
                      const OptimizerOptions& options, DType dtype) {
  constexpr int64_t kFloat = size_of(DType::f32);
  int64_t bytes = 0;
  for (const Named<Parameter>& parameter : model.named_parameters()) {
    const ParameterState& state = parameter.item.state();
    const int64_t moments = std::ssize(rule_for(parameter, rule, options).state_names());
    int64_t each = state.frozen ? 0 : moments * kFloat;
    if (!state.materialized()) each += size_of(dtype) + (state.frozen ? 0 : (dtype == DType::f32 ? 1 : 2) * kFloat);
    const ParameterPlacement& plain = state;
    const ParameterPlacement held = state.is_to_be_held_quantized() ? plain.quantized(mesh) : plain;
    bytes += each * slab_size(held.master_layout().local_shape(mesh, held.shape));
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
