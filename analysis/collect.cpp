#include "weft/analysis/collect.h"

#include "weft/mesh/collectives.h"
#include "weft/mesh/host_exchange.h"

namespace weft {

void collect_on_first(const DeviceMesh& mesh, const std::string& bytes,
                      const std::function<void(const std::string&)>& take) {
  const std::vector<std::string> sizes = all_gather_text(mesh, std::to_string(bytes.size()), "collecting results");
  Device& device = mesh.device();
  const auto room_for = [&](size_t size) { return Tensor::zeros(device, {ceil_div<int64_t>(size, 4)}, DType::i32); };
  if (mesh.rank() != 0) {
    const Tensor words = room_for(bytes.size());
    device.upload(words.data(), bytes.data(), bytes.size());
    return emit_collective(mesh, Collective::Kind::send, {{{words, {}, {words.size()}}}}, 0);
  }
  take(bytes);
  for (int rank = 1; rank < mesh.size(); ++rank) {
    std::string received(std::stoull(sizes[rank]), '\0');
    const Tensor words = room_for(received.size());
    emit_collective(mesh, Collective::Kind::receive, {{{{}, words, {words.size()}}}}, rank);
    device.download(received.data(), words.data(), received.size());
    take(received);
  }
}

}  // namespace weft
