#include "weft/mesh/process/connect.h"

#include <cstdlib>

#include "weft/mesh/cuda/backends.h"
#include "weft/mesh/process/transport.h"

namespace weft::process {
namespace {

std::unique_ptr<Communicator> connect_cpu(Cohort& cohort, Device& device) {
  const Exchange exchange = [&](const std::string& own) {
    cohort.publish("addresses", own);
    std::vector<std::string> all(cohort.members().size());
    for (int rank = 0; rank < std::ssize(all); ++rank) all[rank] = cohort.await("addresses", rank);
    return all;
  };
  const Deadline deadline = deadline_after(cohort.timeout());
  auto transport = connect_gloo(cohort.job(), cohort.rank(), cohort.address(), exchange, deadline);
  return make_message_communicator(device, std::move(transport), cohort.job(), cohort.rank(), deadline);
}

std::unique_ptr<Communicator> connect_gpu(Cohort& cohort, Device& device) {
  if (cohort.rank() == 0) cohort.publish("NCCL id", nccl_unique_id());
  return make_nccl_communicator(device, cohort.await("NCCL id", 0), cohort.rank(), cohort.job(), cohort.timeout());
}

std::shared_ptr<Device> take_gpu(const Cohort& cohort) {
  const auto is_neighbour = [&](const Member& member) { return member.shares_host_with(cohort.self()); };
  const auto first_on_host = std::ranges::find_if(cohort.members(), is_neighbour) - cohort.members().begin();
  // With no GPU, making the device says why.
  return make_cuda_device(cohort.assignment().gpu(std::max(1, gpu_count()), cohort.rank() - first_on_host));
}

bool tp_crosses_hosts(const MeshShape& shape, const std::vector<Member>& members) {
  int stride = static_cast<int>(members.size());
  for (const MeshAxis& axis : shape) {
    stride /= axis.size;
    for (int rank = 0; axis.name == "tp" && rank < std::ssize(members); ++rank) {
      if (!members[rank].shares_host_with(members[rank - rank / stride % axis.size * stride])) return true;
    }
  }
  return false;
}

}  // namespace

RankResources connect(Cohort& cohort, const MeshShape& shape, DeviceKind device) {
  const int size = cohort.job()->size();
  check(rank_count(shape) == size, R"({} started {} process{}, but mesh "{}" needs {}, one for each rank.)",
        cohort.assignment().launcher, size, size == 1 ? "" : "es", to_string(shape), rank_count(shape));
  if (cohort.rank() == 0) fmt::print(stderr, "{}", describe_layout(shape, cohort.members()));

  const bool cuda = device == DeviceKind::cuda;
  if (cuda && cohort.assignment().one_host) setenv("NCCL_SOCKET_IFNAME", "lo", /*overwrite=*/0);
  RankResources resources{.device = cuda ? take_gpu(cohort) : make_cpu_device()};
  resources.world = size == 1 ? make_solo_communicator(*resources.device)
                    : cuda    ? connect_gpu(cohort, *resources.device)
                              : connect_cpu(cohort, *resources.device);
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

}  // namespace weft::process
