#pragma once

#include <memory>
#include <string>

#include "weft/kernels/cuda/launchers.h"

namespace weft::detail::cuda {

/// cuDNN's fused attention, on one stream. Its statistics are the same as ours, so either direction may be ours while
/// the other is cuDNN's. A call goes backward if it has gradients, each of which must have its tensor's stride.
class CudnnAttention {
 public:
  virtual ~CudnnAttention() = default;

  /// False for the calls that are left to our own kernels by design: those in f32, and those with a mask other than a
  /// band on the main diagonal.
  virtual bool is_meant_for(Queue /*queue*/, const Attention& operands) {
    const AttentionOptions& options = operands.options;
    if (operands.limits || (options.causal && options.keys() != options.seq)) return false;
    return operands.q.dtype == DType::bf16 && operands.q.size() > 0 && options.seq > 1 && options.keys() > 1;
  }
  /// Why cuDNN can't run such a call, or an empty string if it can.
  virtual std::string refusal(Queue queue, const Attention& operands) = 0;
  /// For a call that is not refused.
  virtual void run(Queue queue, const Attention& operands) = 0;
};

/// Unless it is `deterministic`, the backward pass sums in no fixed order, so its last bits vary. In a build without
/// cuDNN, the result refuses every call.
std::unique_ptr<CudnnAttention> make_cudnn_attention(bool deterministic);

}  // namespace weft::detail::cuda
