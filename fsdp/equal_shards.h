#pragma once

#include <vector>

#include "weft/nn/parameter_unit.h"

// FSDP's two collectives in the form that NCCL is fast at. Its all-gather and reduce-scatter need the same count on
// every rank, and each buffer costs a ring's latency however small it is. So every shard travels at the size of the
// largest, and a unit's vectors travel as one buffer.
//
// Shards are cut by ceiling division, so all the padding comes at the end of a gathered tensor: 10 rows over 4 ranks
// are 3, 3, 3 and 1, followed by 2 rows of padding. Nothing ever uses what the padding holds.

namespace weft::detail {

/// Gathers the members over the 1-D `axis` in one collective. Returns their tensors as ops see them.
std::vector<Tensor> all_gather_equal_shards(const DeviceMesh& axis, const ParameterUnit::Members& members);

/// Takes the moves that begin with a reduce-scatter of rows over `axis` through that hop, in one collective. Returns
/// what is left to do, in the same order.
std::vector<Move> reduce_scatter_equal_shards(const DeviceMesh& axis, std::vector<Move> moves);

}  // namespace weft::detail
