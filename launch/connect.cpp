#include "weft/launch/connect.h"

#include <cstdlib>

#include "weft/mesh/axis_roles.h"
#include "weft/mesh/cuda/backends.h"
#include "weft/mesh/tcp/connect_peers.h"
#include "weft/mesh/tcp/tcp_communicator.h"

namespace weft::detail::process {
namespace {

std::unique_ptr<Communicator> connect_cpu(ProcessGroup& group, Device& device) {
  const ShareText share = [&](const std::string& own) {
    group.publish("addresses", own);
    std::vector<std::string> all(group.members().size());
    for (int rank = 0; rank < std::ssize(all); ++rank) all[rank] = group.await("addresses", rank);
    return all;
  };
  const Deadline deadline = deadline_after(group.timeout());
  return make_tcp_communicator(device, group.job(), group.rank(),
                               connect_peers(*group.job(), group.rank(), group.address(), share, deadline));
}

std::unique_ptr<Communicator> connect_gpu(ProcessGroup& group, Device& device) {
  if (group.rank() == 0) group.publish("NCCL id", nccl_unique_id());
  return make_nccl_communicator(device, group.await("NCCL id", 0), group.rank(), group.job(), group.timeout());
}

std::shared_ptr<Device> take_gpu(const ProcessGroup& group) {
  const auto is_neighbour = [&](const Member& member) { return member.shares_host_with(group.self()); };
  const auto first_on_host = std::ranges::find_if(group.members(), is_neighbour) - group.members().begin();
  // If there is no GPU, make_cuda_device throws an error that says why.
  return make_cuda_device(group.assignment().gpu(std::max(1, gpu_count()), group.rank() - first_on_host));
}

bool tp_crosses_hosts(const MeshShape& shape, const std::vector<Member>& members) {
  int stride = static_cast<int>(members.size());
  for (const MeshAxis& axis : shape) {
    stride /= axis.size;
    for (int rank = 0; axis.name == kTensorAxis && rank < std::ssize(members); ++rank) {
      if (!members[rank].shares_host_with(members[rank - rank / stride % axis.size * stride])) return true;
    }
  }
  return false;
}

}  // namespace

void keep_nccl_on_loopback() { setenv("NCCL_SOCKET_IFNAME", "lo", /*overwrite=*/0); }

RankResources connect(ProcessGroup& group, const MeshShape& shape, DeviceKind device) {
  const int size = group.job()->size();
  const bool cuda = device == DeviceKind::cuda;
  group.check_same_mesh(fmt::format("{} on {}", to_string(shape), cuda ? "CUDA" : "the CPU"));
  check(rank_count(shape) == size,
        R"({} started {} processes, but mesh "{}" needs {}, one for each rank. Give a mesh of {}, such as dp={}.)",
        group.assignment().launcher, size, to_string(shape), rank_count(shape), size, size);
  if (group.rank() == 0) fmt::print(stderr, "{}", describe_layout(shape, group.members()));

  if (cuda && group.assignment().one_host) keep_nccl_on_loopback();
  RankResources resources{.device = cuda ? take_gpu(group) : make_cpu_device()};
  resources.world = cuda ? connect_gpu(group, *resources.device) : connect_cpu(group, *resources.device);
  return resources;
}

std::string describe_layout(const MeshShape& shape, const std::vector<Member>& members) {
  std::string text = fmt::format("weft: mesh {}, a process for each rank:", to_string(shape));
  std::vector<int> ranks;
  for (int rank = 0; const Member& member : members) {
    ranks.push_back(rank++);
    const bool last = rank == std::ssize(members);
    if (!last && members[rank].shares_host_with(member)) continue;
    text += fmt::format(" {} on {} ({}){}", name_ranks(std::exchange(ranks, {})), member.host, member.address,
                        last ? ".\n" : ";");
  }
  if (tp_crosses_hosts(shape, members)) {
    text +=
        "weft: warning: tp crosses hosts, so every layer waits for the network. Make tp the last axis, with a size "
        "that divides the ranks on each host.\n";
  }
  return text;
}

}  // namespace weft::detail::process
