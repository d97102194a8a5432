#pragma once

#include <nccl.h>

#include "weft/mesh/communicator.h"

namespace weft::detail {

/// Makes the NCCL calls for `rank`'s part in `collective`, inside a group that the caller has opened. NCCL's gathers
/// and scatters need equal counts; otherwise each piece is a broadcast, a reduce or a send of its own.
void call_nccl(const Collective& collective, int rank, int size, ncclComm_t communicator, cudaStream_t stream);

}  // namespace weft::detail
