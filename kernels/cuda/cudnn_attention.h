#pragma once

#include <memory>

#include "weft/kernels/cuda/launchers.h"

namespace weft::cuda {

/// cuDNN's fused attention, for bf16. Each call returns false, having queued nothing, for a problem that cuDNN has no
/// kernel for. Its statistics are the same as ours, so either direction may be ours while the other is cuDNN's.
class CudnnAttention {
 public:
  virtual ~CudnnAttention() = default;
  virtual bool forward(Queue queue, const Attention& operands) = 0;
  /// Its sums come in no fixed order, so their last bits vary from run to run.
  virtual bool backward(Queue queue, const Attention& operands) = 0;
};

/// Null in a build without cuDNN.
std::unique_ptr<CudnnAttention> make_cudnn_attention();

}  // namespace weft::cuda
