#pragma once

#include <nccl.h>

#include <deque>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "tests/cuda_host/machine.h"
#include "tests/cuda_host/nccl_order.h"

namespace weft::cuda_host {

/// One NCCL call on one rank.
struct NcclCall {
  enum class Kind { all_gather, reduce_scatter, all_reduce, reduce, broadcast, send, receive };

  Kind kind;
  const void* input;
  void* output;
  size_t count;
  ncclDataType_t type;
  int root;                  ///< Or the peer.
  KernelRun* run = nullptr;  ///< Set once the call is under way.
  bool done = false;
};

/// What the ranks of one communicator share.
struct Clique {
  using Queue = std::deque<std::shared_ptr<NcclCall>>;

  struct Split {
    std::string name;
    int arrived = 0;
    std::map<int, std::set<std::pair<int, int>>> members;  ///< By color, their keys and ranks.
  };

  int size = 0;
  std::map<int, int> gpus;  ///< Of the ranks that have joined.
  std::map<int, Split> splits;
  std::map<std::pair<int, int>, std::set<int>> connecting;  ///< By sender and receiver, which of the two have asked.

  // The calls of running kernels that still lack a partner.
  std::map<int, Queue> collectives;
  std::map<std::pair<int, int>, Queue> sends, receives;  ///< By sender and receiver.
};

/// One rank's end of a communicator. Kernels and graphs keep it alive.
struct Endpoint {
  std::shared_ptr<Clique> clique;
  int rank = 0;
  int gpu = 0;
  bool orders_launches = false;  ///< NCCL_LAUNCH_ORDER_IMPLICIT
  bool mixes_graphs = true;      ///< NCCL_GRAPH_MIXING_SUPPORT
  bool aborted = false;

  // Of the kernel that is running, if one is.
  KernelRun* run = nullptr;
  Clique::Queue calls;
};

/// Checks that the buffers are on the rank's GPU, and either apart or in place at the documented offset.
void check_buffers(const Endpoint& endpoint, const NcclCall& call);

/// Queues a group's kernel. It holds its stream until the peers' kernels run too, or it is aborted.
cudaError_t submit_nccl_kernel(cudaStream_t stream, const std::shared_ptr<Endpoint>& endpoint,
                               std::vector<NcclCall> calls);

/// Makes a rank's kernels quit. Its peers' go on waiting.
void abort_kernels(Endpoint& endpoint);

}  // namespace weft::cuda_host
