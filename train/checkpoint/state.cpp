#include "weft/train/checkpoint/state.h"

#include <set>

#include "weft/mesh/collectives.h"
#include "weft/mesh/host_exchange.h"
#include "weft/runtime/error.h"
#include "weft/runtime/recorder.h"

namespace weft {
namespace {

/// What a rank tells the others of its part: the type, then the region.
std::string encode_offer(const DTensor& tensor) {
  const Region region = local_region(tensor);
  return static_cast<char>(tensor.dtype()) +
         std::string(reinterpret_cast<const char*>(region.data()), region.size() * sizeof(Range));
}

std::pair<DType, Region> decode_offer(const std::string& offer) {
  Region region(offer.size() / sizeof(Range));
  offer.copy(reinterpret_cast<char*>(region.data()), region.size() * sizeof(Range), 1);
  return {static_cast<DType>(offer[0]), region};
}

void check_not_partial(const DTensor& tensor) {
  check(tensor.layout().partial == 0 && tensor.to_local().contiguous(),
        "a partial or strided tensor can't be saved or loaded; redistribute {} first.", to_string(tensor));
}

}  // namespace

Region local_region(const DTensor& tensor) {
  check_not_partial(tensor);
  Region region;
  for (size_t dim = 0; dim < tensor.ndim(); ++dim) region.push_back(tensor.local_range(dim));
  return region;
}

bool saves_part(const DTensor& tensor, int64_t turn) {
  const DeviceMesh& mesh = tensor.mesh();
  for (int axis = 0; axis < mesh.ndim(); ++axis) {
    if ((tensor.layout().sharded() & axis_bit(axis)) != 0) continue;
    const DeviceMesh replicas = mesh.root_axis(axis);
    if (replicas.rank() != turn % replicas.size()) return false;
    turn /= replicas.size();
  }
  return true;
}

void load_state(const TensorStore& store, const StateDict& state) {
  for (const auto& [name, tensor] : state) store.require({name, tensor.shape(), tensor.dtype()});
  for (const auto& [name, tensor] : state) store.read(name, local_region(tensor), tensor.to_local());
}

void stream_to_first_rank(const DeviceMesh& mesh, const DTensor& tensor, const std::string& name,
                          const std::function<void(const Region&, const std::byte*)>& take) {
  const std::vector<std::string> offers = all_gather_text(mesh, tensor ? encode_offer(tensor) : "", name);
  Device& device = mesh.device();
  const ContextGuard context(device.recorder(), name);
  std::set<std::string> seen;
  std::vector<std::byte> staging;
  for (int rank = 0; rank < mesh.size(); ++rank) {
    if (offers[rank].empty() || !seen.insert(offers[rank]).second) continue;
    if (mesh.rank() != 0 && mesh.rank() != rank) continue;
    const auto [dtype, region] = decode_offer(offers[rank]);
    for (const Region& part : split_region(region)) {
      const Range span = span_within(part, region);
      const Tensor elements = rank == mesh.rank() ? tensor.to_local().reshape({tensor.to_local().size()}).slice(span)
                                                  : Tensor::empty(device, {span.size()}, dtype);
      if (mesh.rank() != 0) {
        const TensorTransfer transfer{.input = elements, .counts = {span.size()}};
        emit_collective(mesh, Collective::Kind::send, {&transfer, 1}, /*peer=*/0);
        continue;
      }
      if (rank != 0) {
        const TensorTransfer transfer{.output = elements, .counts = {span.size()}};
        emit_collective(mesh, Collective::Kind::receive, {&transfer, 1}, /*peer=*/rank);
      }
      staging.resize(span.size() * size_of(dtype));
      device.download(staging.data(), elements.data(), staging.size());
      take(part, staging.data());
    }
  }
}

}  // namespace weft
