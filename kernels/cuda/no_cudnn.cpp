#include "weft/kernels/cuda/cudnn_attention.h"

namespace weft::cuda {

std::unique_ptr<CudnnAttention> make_cudnn_attention() { return nullptr; }

}  // namespace weft::cuda
