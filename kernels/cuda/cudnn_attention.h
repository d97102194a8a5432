#pragma once

#include <memory>

#include "weft/kernels/cuda/launchers.h"

namespace weft::cuda {

/// cuDNN's fused attention, for bf16, on one stream. Its statistics are the same as ours, so either direction may be
/// ours while the other is cuDNN's. Going backward its sums come in no fixed order, so their last bits vary.
class CudnnAttention {
 public:
  virtual ~CudnnAttention() = default;

  /// Goes backward if there are gradients. Returns false, having queued nothing, if cuDNN has no kernel for the job.
  virtual bool run(Queue queue, const Attention& operands) = 0;
};

/// Null in a build without cuDNN, and with one older than 9.16.
std::unique_ptr<CudnnAttention> make_cudnn_attention();

}  // namespace weft::cuda
