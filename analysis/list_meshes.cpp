// The meshes that a search tries, for analysis/search.h. Sizes that are close perform much alike, so those of most axes
// go by factors of two, and the number of meshes grows with the logarithm of the number of devices.

#include <algorithm>

#include "weft/analysis/search.h"
#include "weft/mesh/axis_roles.h"
#include "weft/mesh/coordinates.h"
#include "weft/runtime/error.h"

namespace weft {

using namespace detail;

namespace {

std::vector<int> divisors(int number) {
  std::vector<int> found;
  for (int divisor = 1; divisor <= number; ++divisor) {
    if (number % divisor == 0) found.push_back(divisor);
  }
  return found;
}

/// The sizes of the axes outside FSDP's.
struct OuterAxes {
  int pp = 1;
  int replicate = 1;
};

std::vector<OuterAxes> outer_axes(int devices, int per_host, int tp) {
  constexpr int kMostStages = 16, kFewStages = 4;
  const int hosts = ceil_div(devices, per_host);
  std::vector<OuterAxes> found(1);
  int last_shards = 0, last_stages = 2 * kMostStages;
  for (const int shards : divisors(devices / tp)) {
    const int outer = devices / tp / shards;
    if (outer == 1) continue;
    if ((shards == 1 || shards * tp % per_host == 0) && shards >= 2 * last_shards) {
      found.push_back({.replicate = outer});
      last_shards = shards;
    }
    if (outer <= std::clamp(hosts, 2, kMostStages) && (outer <= kFewStages || 2 * outer <= last_stages)) {
      found.push_back({.pp = outer});
      last_stages = outer;
    }
  }
  return found;
}

/// The sizes above 1 for cp, out of the `ranks` that would otherwise be data parallel.
std::vector<int> context_sizes(int ranks, int tp, const JobShape& job) {
  // With fewer tokens than these on a rank, activations are seldom what fills its memory.
  constexpr int64_t kManyTokens = 8192;
  std::vector<int> sizes;
  int last = 1;
  for (const int cp : divisors(ranks)) {
    const bool ranks_are_idle = job.batch < ranks / last;
    if (cp > job.seq || (!ranks_are_idle && job.seq / cp / tp < kManyTokens)) break;
    if (cp >= 2 * last || (cp > 1 && cp == ranks)) sizes.push_back(last = cp);
  }
  return sizes;
}

/// The sizes for ep, out of so many data parallel `ranks`, of which `on_a_host` are neighbours. A larger one gathers
/// fewer weights but more tokens, so besides 1 they are the largest and about half of it.
std::vector<int> expert_sizes(int ranks, int on_a_host, const JobShape& job) {
  std::vector<int> sizes{1};
  for (int ep = on_a_host; ep > 1 && sizes.size() < 3; --ep) {
    const bool is_apart = sizes.size() == 1 || 2 * ep <= sizes.back();
    if (is_apart && ep <= job.experts && ranks % ep == 0 && on_a_host % ep == 0) sizes.push_back(ep);
  }
  return sizes;
}

}  // namespace

std::vector<MeshShape> list_meshes(int devices, int devices_per_host, const JobShape& job) {
  check(devices >= 1 && devices <= kMaxMeshRanks && devices_per_host >= 1,
        "list_meshes: it takes 1 to {} devices and at least 1 on a host, not {} and {}.", kMaxMeshRanks, devices,
        devices_per_host);
  const int per_host = std::min(devices, devices_per_host);
  std::vector<MeshShape> meshes;
  const auto add = [&](const OuterAxes& outer, int cp, int tp) {
    const int ranks = devices / outer.pp / outer.replicate / cp / tp;
    for (const int ep : expert_sizes(ranks, per_host / tp / cp, job)) {
      meshes.push_back(standard_mesh({{kPipelineAxis, outer.pp},
                                      {kReplicaAxis, outer.replicate},
                                      {kShardAxis, ranks / ep},
                                      {kExpertAxis, ep},
                                      {kContextAxis, cp},
                                      {kTensorAxis, tp}}));
    }
  };
  for (const int tp : divisors(per_host)) {
    if (devices % tp != 0) continue;
    for (const OuterAxes& outer : outer_axes(devices, per_host, tp)) add(outer, 1, tp);
    // A pipeline needs many sequences, and replicas need memory to spare. A job that cp helps lacks one or the other.
    for (const int cp : context_sizes(devices / tp, tp, job)) add({}, cp, tp);
  }
  return meshes;
}

}  // namespace weft
