#include "weft/kernels/cuda/cudnn_attention.h"

namespace weft::detail::cuda {
namespace {

class NoCudnn final : public CudnnAttention {
  std::string refusal(Queue /*queue*/, const Attention& /*operands*/) override {
    return "this build of weft has no cuDNN; see docs/cuda.md";
  }
  void run(Queue /*queue*/, const Attention& /*operands*/) override {}
};

}  // namespace

std::unique_ptr<CudnnAttention> make_cudnn_attention(bool /*deterministic*/) { return std::make_unique<NoCudnn>(); }

}  // namespace weft::detail::cuda
