#include "weft/train/checkpoint/state.h"

#include "weft/dtensor/quantized.h"
#include "weft/mesh/host_exchange.h"
#include "weft/runtime/error.h"
#include "weft/runtime/recorder.h"

namespace weft {

using namespace detail;

namespace {

/// Large enough that ranks rarely wait for each other, and small enough to stay in the cache.
constexpr int64_t kStreamedElements = 1 << 20;

/// The part of `tensor` that `rank` holds, unless it is a replica of an earlier rank's.
std::optional<Region> own_region(const DTensor& tensor, int rank) {
  const MeshShape& mesh = tensor.mesh().shape();
  const std::vector<int> coordinates = coordinates_of(mesh, rank);
  for (int axis = 0; axis < std::ssize(mesh); ++axis) {
    if (coordinates[axis] != 0 && (tensor.layout().sharded() & axis_bit(axis)) == 0) return std::nullopt;
  }
  Region region;
  for (size_t dim = 0; dim < tensor.ndim(); ++dim)
    region.push_back(tensor.layout().range_at(mesh, coordinates, tensor.shape(), dim));
  return region;
}

const std::byte* readable_on_host(const Tensor& elements, std::vector<std::byte>& room) {
  if (elements.device().kind() == DeviceKind::cpu) return elements.data();
  const size_t bytes = elements.size() * size_of(elements.dtype());
  room.resize(std::max(room.size(), bytes));
  elements.device().download(room.data(), elements.data(), bytes);
  return room.data();
}

void check_not_partial(const DTensor& tensor) {
  check(tensor.layout().partial == 0 && tensor.to_local().contiguous(),
        "a partial or strided tensor can't be saved or loaded; redistribute {} first.", to_string(tensor));
}

}  // namespace

Region detail::local_region(const DTensor& tensor) {
  check_not_partial(tensor);
  Region region;
  for (size_t dim = 0; dim < tensor.ndim(); ++dim) region.push_back(tensor.local_range(dim));
  return region;
}

bool detail::saves_part(const DTensor& tensor, int64_t turn) {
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
  for (const auto& [name, tensor] : state) {
    const Region region = local_region(tensor);
    overwrite_weight(tensor.mesh(), tensor.to_local(),
                     [&, &name = name](const Tensor& local) { store.read(name, region, local); });
  }
}

void detail::stream_to_first_rank(
    const StateDict& state, DType dtype,
    const std::function<void(const std::string&, const Region&, const std::byte*)>& take) {
  Tensor buffer;
  std::vector<std::byte> on_host;
  for (const auto& [name, tensor] : state) {
    check_not_partial(tensor);
    const DeviceMesh& mesh = tensor.mesh();
    const ContextGuard context(mesh.device().recorder(), name);
    const Tensor flat = tensor.to_local().reshape({tensor.to_local().size()});
    for (int holder = 0; holder < mesh.size(); ++holder) {
      const auto region = mesh.rank() == 0 || mesh.rank() == holder ? own_region(tensor, holder) : std::nullopt;
      if (!region) continue;
      for (const Region& part : split_region(*region, kStreamedElements)) {
        const Range span = span_within(part, *region);
        if (!buffer || buffer.size() < span.size()) buffer = Tensor::empty(mesh.device(), {span.size()}, dtype);
        const Tensor elements = buffer.slice({0, span.size()});
        // Each rank converts its own part, so rank 0 is left with little but the writing.
        if (mesh.rank() == holder) emit_copy(mesh, flat.slice(span), write_to(elements));
        send_to_first_rank(mesh, holder, elements);
        if (mesh.rank() != 0) continue;
        take(name, part, readable_on_host(elements, on_host));
      }
    }
  }
}

}  // namespace weft
