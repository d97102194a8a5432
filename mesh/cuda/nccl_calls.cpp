#include "weft/mesh/cuda/nccl_calls.h"

#include <algorithm>

#include "weft/mesh/cuda/nccl_session.h"
#include "weft/mesh/segments.h"

namespace weft::detail {
namespace {

ncclDataType_t nccl_type(DType dtype) {
  switch (dtype) {
    case DType::f32: return ncclFloat32;
    case DType::bf16: return ncclBfloat16;
    case DType::i32: return ncclInt32;
  }
  __builtin_unreachable();
}

}  // namespace

void call_nccl(const Collective& collective, int rank, int size, ncclComm_t communicator, cudaStream_t stream) {
  constexpr int kAll = TransferSegment::kEveryRank;
  std::vector<TransferSegment> segments;
  find_segments(collective, rank, size, segments);
  for (const auto& [index, from, to, count, input_offset, output_offset] : segments) {
    const Transfer& transfer = collective.transfers[index];
    const ncclDataType_t type = nccl_type(transfer.dtype);
    const bool gives = from == kAll || from == rank, takes = to == kAll || to == rank;
    const void* input = gives ? static_cast<const std::byte*>(transfer.input) + input_offset : nullptr;
    void* output = takes ? static_cast<std::byte*>(transfer.output) + output_offset : nullptr;
    // With equal counts, the call for the first piece moves them all.
    const bool equal = std::ranges::count(transfer.counts, count) == size;

    if (collective.kind == Collective::Kind::all_gather && equal) {
      if (from == 0) check_nccl(ncclAllGather(transfer.input, transfer.output, count, type, communicator, stream));
    } else if (collective.kind == Collective::Kind::reduce_scatter && equal) {
      if (to != 0) continue;
      check_nccl(ncclReduceScatter(transfer.input, transfer.output, count, type, ncclSum, communicator, stream));
    } else if (from == kAll && to == kAll) {
      check_nccl(ncclAllReduce(input, output, count, type, ncclSum, communicator, stream));
    } else if (from == kAll) {
      check_nccl(ncclReduce(input, output, count, type, ncclSum, to, communicator, stream));
    } else if (to == kAll) {
      check_nccl(ncclBroadcast(gives ? input : output, output, count, type, from, communicator, stream));
    } else {
      if (gives) check_nccl(ncclSend(input, count, type, to, communicator, stream));
      if (takes) check_nccl(ncclRecv(output, count, type, from, communicator, stream));
    }
  }
}

}  // namespace weft::detail
