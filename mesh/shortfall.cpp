#include "weft/mesh/shortfall.h"

#include <algorithm>
#include <cstring>
#include <map>

#include "weft/mesh/host_exchange.h"
#include "weft/runtime/bytes.h"

namespace weft {

std::optional<Shortfall> find_shortfall(const DeviceMesh& mesh, size_t bytes) {
  struct Claim {
    size_t memory, needed, free;
  };
  Device& device = mesh.device();
  const DeviceMesh whole = mesh.root();
  Claim claim{std::hash<std::string>()(device.memory_name()), bytes, device.free_bytes()};
  const std::string claims = gather_words(whole, {reinterpret_cast<const char*>(&claim), sizeof claim},
                                          std::vector<int64_t>(whole.size(), sizeof claim / 4), "the check of memory");

  std::map<size_t, Shortfall> memories;
  for (int rank = 0; rank < whole.size(); ++rank) {
    std::memcpy(&claim, claims.data() + rank * sizeof claim, sizeof claim);
    Shortfall& memory =
        memories.try_emplace(claim.memory, Shortfall{device.kind(), rank, 0, 0, SIZE_MAX}).first->second;
    ++memory.ranks;
    memory.needed += claim.needed;
    memory.free = std::min(memory.free, claim.free);
  }
  std::optional<Shortfall> worst;
  for (const auto& [name, memory] : memories) {
    if (memory.needed <= memory.free) continue;
    if (!worst || memory.needed - memory.free > worst->needed - worst->free) worst = memory;
  }
  return worst;
}

std::string describe(const Shortfall& shortfall, std::string_view what) {
  const auto& [device, first_rank, ranks, needed, free] = shortfall;
  return fmt::format("out of memory: {} needs {} on the {} of rank {}{}, and {} is free.", what, format_bytes(needed),
                     device == DeviceKind::cuda ? "GPU" : "host", first_rank,
                     ranks > 1 ? fmt::format(", for the {} ranks that share it", ranks) : "", format_bytes(free));
}

}  // namespace weft
