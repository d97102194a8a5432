#include "tests/cuda_host/nccl_kernels.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "weft/runtime/dtype.h"

namespace weft::cuda_host {
namespace {

using CallKind = NcclCall::Kind;
using Bytes = std::vector<std::byte>;

size_t bytes_of(const NcclCall& call) {
  return call.count * (call.type == ncclUint8 ? 1 : call.type == ncclBfloat16 ? 2 : 4);
}

Bytes read(const void* data, size_t offset, size_t bytes) {
  const std::byte* first = static_cast<const std::byte*>(data) + offset;
  return {first, first + bytes};
}

/// Piece `piece` of every input, summed as a ring does: starting from some rank, and rounded at each hop.
Bytes ring_sum(const std::vector<std::shared_ptr<NcclCall>>& calls, size_t piece) {
  const NcclCall& any = *calls[0];
  insist(any.type == ncclFloat32 || any.type == ncclBfloat16, "only sums of floats are modelled.");
  const auto input = [&](size_t hop) {
    return read(calls[(piece + hop) % calls.size()]->input, piece * bytes_of(any), bytes_of(any));
  };
  Bytes sum = input(1);
  for (size_t hop = 2; hop <= calls.size(); ++hop) {
    const Bytes next = input(hop);
    for (size_t i = 0; i < any.count; ++i) {
      if (any.type == ncclFloat32) {
        reinterpret_cast<float*>(sum.data())[i] += reinterpret_cast<const float*>(next.data())[i];
      } else {
        BFloat16& value = reinterpret_cast<BFloat16*>(sum.data())[i];
        value = to_bfloat16(to_float(value) + to_float(reinterpret_cast<const BFloat16*>(next.data())[i]));
      }
    }
  }
  return sum;
}

void run_collective(const std::vector<std::shared_ptr<NcclCall>>& calls) {
  const NcclCall& first = *calls[0];
  for (const auto& call : calls) {
    insist(
        call->kind == first.kind && call->count == first.count && call->type == first.type && call->root == first.root,
        "ranks made different NCCL calls, or gave different counts, types or roots.");
  }
  Bytes result;
  if (first.kind == CallKind::all_gather) {
    for (const auto& call : calls) std::ranges::copy(read(call->input, 0, bytes_of(first)), back_inserter(result));
  } else if (first.kind == CallKind::broadcast) {
    result = read(calls[first.root]->input, 0, bytes_of(first));
  } else if (first.kind != CallKind::reduce_scatter) {
    result = ring_sum(calls, 0);
  }
  for (int rank = 0; rank < std::ssize(calls); ++rank) {
    if (first.kind == CallKind::reduce_scatter) result = ring_sum(calls, rank);
    if (first.kind != CallKind::reduce || rank == first.root) {
      std::ranges::copy(result, static_cast<std::byte*>(calls[rank]->output));
    }
    calls[rank]->done = true;
  }
}

std::shared_ptr<NcclCall> take_oldest(Clique::Queue& queue) {
  auto call = std::move(queue.front());
  queue.pop_front();
  return call;
}

/// Brings a call to its partners, and runs it if it is the last of them.
void arrive(const Endpoint& endpoint, const std::shared_ptr<NcclCall>& call) {
  Clique& clique = *endpoint.clique;
  if (call->kind == CallKind::send || call->kind == CallKind::receive) {
    const bool sending = call->kind == CallKind::send;
    const auto pair = sending ? std::pair(endpoint.rank, call->root) : std::pair(call->root, endpoint.rank);
    (sending ? clique.sends : clique.receives)[pair].push_back(call);
    if (clique.sends[pair].empty() || clique.receives[pair].empty()) return;
    const auto send = take_oldest(clique.sends[pair]), receive = take_oldest(clique.receives[pair]);
    if (send->count != receive->count || send->type != receive->type) return;  // Both hang.
    meet(std::array{send->run, receive->run});
    std::memcpy(receive->output, send->input, bytes_of(*send));
    send->done = receive->done = true;
    return;
  }
  clique.collectives[endpoint.rank].push_back(call);
  for (int rank = 0; rank < clique.size; ++rank) {
    if (clique.collectives[rank].empty()) return;
  }
  std::vector<std::shared_ptr<NcclCall>> calls(clique.size);
  std::vector<KernelRun*> runs(clique.size);
  for (int rank = 0; rank < clique.size; ++rank) {
    calls[rank] = take_oldest(clique.collectives[rank]);
    runs[rank] = calls[rank]->run;
  }
  meet(runs);
  run_collective(calls);
}

/// Starts the calls of the running kernel whose turn has come, and returns whether all have finished. NCCL pairs the
/// n-th send to the rank some places ahead with the n-th receive from the rank as many places behind, and starts a pair
/// only when the pair before it has finished.
bool advance(Endpoint& endpoint) {
  const int size = endpoint.clique->size;
  std::map<std::pair<CallKind, int>, int> counts;     // By kind and peer.
  std::map<int, std::map<int, Clique::Queue>> pairs;  // By places, and then by n.
  const auto start = [&](const std::shared_ptr<NcclCall>& call) {
    if (std::exchange(call->run, endpoint.run) == nullptr) arrive(endpoint, call);
  };
  for (const auto& call : endpoint.calls) {
    if (call->kind == CallKind::send || call->kind == CallKind::receive) {
      const int places = (call->root - endpoint.rank) * (call->kind == CallKind::send ? 1 : -1);
      pairs[(places + size) % size][counts[{call->kind, call->root}]++].push_back(call);
    } else {
      start(call);
    }
  }
  for (const auto& [places, in_turn] : pairs) {
    for (const auto& [n, pair] : in_turn) {
      std::ranges::for_each(pair, start);
      if (!std::ranges::all_of(pair, &NcclCall::done)) break;
    }
  }
  return std::ranges::all_of(endpoint.calls, &NcclCall::done);
}

}  // namespace

void abort_kernels(Endpoint& endpoint) {
  endpoint.aborted = true;
  Clique& clique = *endpoint.clique;
  clique.collectives.erase(endpoint.rank);
  std::erase_if(clique.sends, [&](const auto& queue) { return queue.first.first == endpoint.rank; });
  std::erase_if(clique.receives, [&](const auto& queue) { return queue.first.second == endpoint.rank; });
}

void check_buffers(const Endpoint& endpoint, const NcclCall& call) {
  const bool root = call.root == endpoint.rank;
  const bool reads = call.kind != CallKind::receive && (call.kind != CallKind::broadcast || root);
  const bool writes = call.kind != CallKind::send && (call.kind != CallKind::reduce || root);
  const size_t piece = bytes_of(call), whole = piece * endpoint.clique->size;
  const size_t input_bytes = call.kind == CallKind::reduce_scatter ? whole : piece;
  const size_t output_bytes = call.kind == CallKind::all_gather ? whole : piece;
  const auto on_gpu = [&](const void* address, size_t bytes) {
    const Block* block = machine().block_of(address, bytes);
    return block && block->kind == Block::Kind::device && block->gpu == endpoint.gpu;
  };
  insist((!reads || on_gpu(call.input, input_bytes)) && (!writes || on_gpu(call.output, output_bytes)),
         "an NCCL buffer is not on the communicator's GPU.");

  const auto *input = static_cast<const std::byte*>(call.input), *output = static_cast<const std::byte*>(call.output);
  if (!reads || !writes || input + input_bytes <= output || output + output_bytes <= input) return;
  const size_t own = endpoint.rank * piece;
  insist(input + (input_bytes > piece ? own : 0) == output + (output_bytes > piece ? own : 0),
         "NCCL buffers overlap, and not at the in-place offset.");
}

cudaError_t submit_nccl_kernel(cudaStream_t stream, const std::shared_ptr<Endpoint>& endpoint,
                               std::vector<NcclCall> calls) {
  // The start is a step of its own, since NCCL's launch order holds a kernel back only until the last one has started.
  const Step begin = at_once([endpoint, calls = std::move(calls)] {
    if (endpoint->aborted) return;
    insist(endpoint->run == nullptr, "two kernels of one NCCL communicator ran at once.");
    endpoint->run = &begin_run(endpoint->gpu, endpoint->orders_launches);
    for (const NcclCall& call : calls) endpoint->calls.push_back(std::make_shared<NcclCall>(call));
  });
  const cudaError_t status = endpoint->orders_launches ? submit_in_order(stream, begin) : submit(stream, begin);
  if (status != cudaSuccess) return status;
  return submit(stream, [endpoint] {
    if (!endpoint->aborted && !advance(*endpoint)) return false;
    endpoint->calls.clear();
    if (endpoint->run != nullptr) finish_run(*std::exchange(endpoint->run, nullptr));
    return true;
  });
}

}  // namespace weft::cuda_host
