// NCCL's entry points, for non-blocking communicators only: a call takes effect when its communicator is next polled.

#include <algorithm>
#include <cstdlib>
#include <string>
#include <utility>

#include "tests/cuda_host/nccl_kernels.h"
#include "tests/cuda_host/nccl_log.h"

using namespace weft::cuda_host;

struct ncclComm {
  std::shared_ptr<Endpoint> endpoint;
  Step in_progress;
  Frontier last_kernel;
  int splits = 0;
  bool finalized = false;
};

namespace {

/// The calls since the outermost ncclGroupStart of this thread.
struct OpenGroup {
  int depth = 0;
  ncclComm_t communicator = nullptr;
  cudaStream_t stream = nullptr;
  std::vector<NcclCall> calls;
  std::vector<ncclComm_t> aborted;
};
thread_local OpenGroup open_group;

NcclLog* open_log = nullptr;

int read_variable(const char* name, int otherwise) {
  const char* text = std::getenv(name);
  return text ? std::stoi(text) : otherwise;
}

/// A rank of the communicator with this name, whose initialisation is in progress until all have joined.
ncclComm_t join(const std::string& name, int size, int rank) {
  static std::map<std::string, std::weak_ptr<Clique>> cliques;
  auto clique = cliques[name].lock();
  if (!clique) cliques[name] = clique = std::make_shared<Clique>(Clique{size});
  for (const auto& member : clique->gpus) insist(member.second != current_gpu(), "two NCCL ranks share a GPU.");
  insist(clique->size == size && rank >= 0 && rank < size && clique->gpus.emplace(rank, current_gpu()).second,
         "ranks disagree about a communicator's size or their places in it.");
  const Endpoint endpoint{.clique = clique,
                          .rank = rank,
                          .gpu = current_gpu(),
                          .orders_launches = read_variable("NCCL_LAUNCH_ORDER_IMPLICIT", 0) != 0,
                          .mixes_graphs = read_variable("NCCL_GRAPH_MIXING_SUPPORT", 1) != 0};
  return new ncclComm{std::make_shared<Endpoint>(endpoint),
                      [clique] { return std::ssize(clique->gpus) == clique->size; }};
}

void insist_idle(ncclComm_t communicator) {
  insist(!communicator->in_progress, "a communicator was used while its last call was in progress.");
}

void outlive_kernels(ncclComm_t communicator) {
  insist(machine().run_until([&] { return communicator->endpoint.use_count() == 1; }),
         "ending a communicator waits for ever: a graph, or a kernel that can't finish, still uses it.");
}

/// A group is launched only once both ends of each of its sends and receives have asked for that direction.
bool connect_peers(const Endpoint& endpoint, const std::vector<NcclCall>& calls) {
  bool connected = true;
  for (const NcclCall& call : calls) {
    const bool sending = call.kind == NcclCall::Kind::send;
    if (!sending && call.kind != NcclCall::Kind::receive) continue;
    auto& ends = endpoint.clique
                     ->connecting[sending ? std::pair(endpoint.rank, call.root) : std::pair(call.root, endpoint.rank)];
    ends.insert(endpoint.rank);
    connected &= ends.contains(call.root);
  }
  return connected;
}

ncclResult_t add_call(const NcclCall& call, ncclComm_t communicator, cudaStream_t stream, ncclRedOp_t op = ncclSum) {
  ncclGroupStart();
  {
    const auto lock = lock_machine();
    const Endpoint& endpoint = *communicator->endpoint;
    insist_idle(communicator);
    insist(op == ncclSum, "only sums are modelled.");
    insist(endpoint.clique->size > 1, "some versions of NCCL mishandle groups of one.");
    insist(
        !communicator->finalized && stream->gpu == endpoint.gpu && call.root >= 0 && call.root < endpoint.clique->size,
        "an NCCL call has a finalized communicator, another GPU's stream, or no such root.");
    insist(open_group.calls.empty() || (open_group.communicator == communicator && open_group.stream == stream),
           "only groups of one communicator and stream are modelled.");
    insist(endpoint.mixes_graphs || stream->capture || reached(machine().gpus[endpoint.gpu].last_graph),
           "an NCCL call was made beside a running graph, with NCCL_GRAPH_MIXING_SUPPORT=0.");
    check_buffers(endpoint, call);
    open_group.communicator = communicator;
    open_group.stream = stream;
    open_group.calls.push_back(call);
  }
  return ncclGroupEnd();
}

}  // namespace

NcclLog::NcclLog() {
  const auto lock = lock_machine();
  open_log = this;
}

NcclLog::~NcclLog() {
  const auto lock = lock_machine();
  open_log = nullptr;
}

ncclResult_t ncclGetVersion(int* version) {
  *version = read_variable("WEFT_HOST_NCCL_VERSION", NCCL_VERSION(2, 28, 9));
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t /*result*/) { return "an error in the double of NCCL"; }
const char* ncclGetLastError(ncclComm_t /*comm*/) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId) {
  const auto lock = lock_machine();
  static int made = 0;
  *uniqueId = {};
  std::to_string(++made).copy(uniqueId->internal + 1, 16);  // Real ids hold zero bytes too.
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank, ncclConfig_t* config) {
  const auto lock = lock_machine();
  insist(config && config->magic == 0xcafebeef && config->blocking == 0, "a blocking communicator can't be aborted.");
  *comm = join({commId.internal, sizeof commId.internal}, nranks, rank);
  return ncclInProgress;
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* newcomm, ncclConfig_t* /*config*/) {
  const auto lock = lock_machine();
  insist_idle(comm);
  insist(reached(comm->last_kernel), "a communicator was split with a call outstanding.");
  insist(color >= 0 || color == NCCL_SPLIT_NOCOLOR, "a color is negative.");
  const std::shared_ptr<Clique> parent = comm->endpoint->clique;
  const int rank = comm->endpoint->rank;
  Clique::Split& split = parent->splits[comm->splits++];
  split.members[color].emplace(key, rank);
  if (++split.arrived == 1) {
    static int made = 0;
    split.name = "split " + std::to_string(++made) + " color ";
  }
  *newcomm = nullptr;
  comm->in_progress = [=, &split] {
    if (split.arrived < parent->size) return false;
    const auto& fellows = split.members[color];
    const auto place = static_cast<int>(std::distance(fellows.begin(), fellows.find({key, rank})));
    if (color >= 0) *newcomm = join(split.name + std::to_string(color), static_cast<int>(fellows.size()), place);
    return true;
  };
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* asyncError) {
  const auto lock = lock_machine();
  if (comm->in_progress && machine().one_in(2) && comm->in_progress()) comm->in_progress = nullptr;
  *asyncError = comm->in_progress ? ncclInProgress : ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  const auto lock = lock_machine();
  insist_idle(comm);
  outlive_kernels(comm);
  comm->finalized = true;
  comm->in_progress = at_once([] {});
  return ncclInProgress;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  const auto lock = lock_machine();
  insist_idle(comm);
  outlive_kernels(comm);
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  ncclGroupStart();
  if (const auto lock = lock_machine(); comm) {
    abort_kernels(*comm->endpoint);
    comm->in_progress = nullptr;
    open_group.aborted.push_back(comm);
  }
  return ncclGroupEnd();
}

ncclResult_t ncclGroupStart() {
  ++open_group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (open_group.depth == 0) return ncclInvalidUsage;
  if (--open_group.depth > 0) return ncclSuccess;
  const OpenGroup group = std::exchange(open_group, {});
  std::ranges::for_each(group.aborted, ncclCommDestroy);
  if (group.calls.empty()) return ncclSuccess;
  group.communicator->in_progress = [group] {
    if (!connect_peers(*group.communicator->endpoint, group.calls)) return false;
    insist(submit_nccl_kernel(group.stream, group.communicator->endpoint, group.calls) == cudaSuccess,
           "an NCCL kernel went to a destroyed stream or a spoiled capture.");
    if (open_log) open_log->groups.push_back({group.stream->gpu, group.stream->capture != nullptr, group.calls});
    group.communicator->last_kernel = group.stream->frontier;
    return true;
  };
  return ncclInProgress;
}

ncclResult_t ncclAllGather(const void* sendbuff, void* recvbuff, size_t sendcount, ncclDataType_t datatype,
                           ncclComm_t comm, cudaStream_t stream) {
  return add_call({NcclCall::Kind::all_gather, sendbuff, recvbuff, sendcount, datatype, 0}, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* sendbuff, void* recvbuff, size_t recvcount, ncclDataType_t datatype,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return add_call({NcclCall::Kind::reduce_scatter, sendbuff, recvbuff, recvcount, datatype, 0}, comm, stream, op);
}

ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  return add_call({NcclCall::Kind::all_reduce, sendbuff, recvbuff, count, datatype, 0}, comm, stream, op);
}

ncclResult_t ncclReduce(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, ncclRedOp_t op,
                        int root, ncclComm_t comm, cudaStream_t stream) {
  return add_call({NcclCall::Kind::reduce, sendbuff, recvbuff, count, datatype, root}, comm, stream, op);
}

ncclResult_t ncclBroadcast(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return add_call({NcclCall::Kind::broadcast, sendbuff, recvbuff, count, datatype, root}, comm, stream);
}

ncclResult_t ncclSend(const void* sendbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add_call({NcclCall::Kind::send, sendbuff, nullptr, count, datatype, peer}, comm, stream);
}

ncclResult_t ncclRecv(void* recvbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add_call({NcclCall::Kind::receive, nullptr, recvbuff, count, datatype, peer}, comm, stream);
}
