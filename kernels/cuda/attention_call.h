#pragma once

#include "weft/kernels/cuda/cudnn_attention.h"
#include "weft/kernels/cuda/selector.h"

namespace weft::detail::cuda {

/// Runs attention, in either direction, on cuDNN or on our own kernels, as `selector` chooses. With the optional
/// `rope_table`, it attends to rotated copies of q and k. `cudnn` is null if cuDNN is not wanted.
void run_attention(Selector& selector, Queue queue, CudnnAttention* cudnn, Attention operands, const View& rope_table);

}  // namespace weft::detail::cuda
