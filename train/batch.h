#pragma once

#include <span>

#include "weft/dtensor/dtensor.h"

namespace weft {

/// What a step trains on. Dimension 0 of both tensors counts the samples of the global batch, and is sharded over the
/// data-parallel axes with kBySample. For a language model they are i32 [batch, seq], and a negative target is ignored.
struct Batch {
  DTensor tokens;
  DTensor targets;
};

/// Deals out whole samples as evenly as can be.
inline constexpr Shard kBySample{.dim = 0, .grain = 1};

/// A global batch of `samples` sequences of `seq` zeros, sharded over `data_mesh`.
Batch zero_batch(const DeviceMesh& data_mesh, int64_t samples, int64_t seq);

/// A batch with room for `rows` sequences of `seq` tokens on each rank of `data_mesh`, from this rank's own data. A
/// rank may have fewer sequences, or none: the rest are ignored, so it keeps up with the others and adds nothing to the
/// loss.
Batch local_batch(const DeviceMesh& data_mesh, int64_t rows, int64_t seq, std::span<const int32_t> tokens,
                  std::span<const int32_t> targets);

}  // namespace weft
