#pragma once

#include "weft/nn/module.h"

namespace weft {

/// Data parallelism with whole parameters on every rank (DDP). Gradients are summed over whichever axes shard the
/// batch, with or without this call; it groups the parameters that are in no unit yet into buckets of about
/// `bucket_bytes`, each reduced in one collective that overlaps the rest of backward.
void replicate(const Module& module, int64_t bucket_bytes = int64_t{25} << 20);

}  // namespace weft
