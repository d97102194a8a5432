// The functions of NCCL that weft calls.

#include <nccl.h>

#include "weft/runtime/cuda/lazy/library.h"

namespace {

const weft::detail::LazyLibrary& nccl() {
  static const weft::detail::LazyLibrary library("libnccl.so.2");
  return library;
}

}  // namespace

WEFT_FORWARD(nccl, ncclAllGather, 6)
WEFT_FORWARD(nccl, ncclAllReduce, 7)
WEFT_FORWARD(nccl, ncclBroadcast, 7)
WEFT_FORWARD(nccl, ncclCommAbort, 1)
WEFT_FORWARD(nccl, ncclCommDestroy, 1)
WEFT_FORWARD(nccl, ncclCommFinalize, 1)
WEFT_FORWARD(nccl, ncclCommGetAsyncError, 2)
WEFT_FORWARD(nccl, ncclCommInitRankConfig, 5)
WEFT_FORWARD(nccl, ncclCommSplit, 5)
WEFT_FORWARD(nccl, ncclGetErrorString, 1)
WEFT_FORWARD(nccl, ncclGetLastError, 1)
WEFT_FORWARD(nccl, ncclGetUniqueId, 1)
WEFT_FORWARD(nccl, ncclGetVersion, 1)
WEFT_FORWARD(nccl, ncclGroupEnd, 0)
WEFT_FORWARD(nccl, ncclGroupStart, 0)
WEFT_FORWARD(nccl, ncclRecv, 6)
WEFT_FORWARD(nccl, ncclReduce, 8)
WEFT_FORWARD(nccl, ncclReduceScatter, 7)
WEFT_FORWARD(nccl, ncclSend, 6)
