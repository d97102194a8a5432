#include "weft/kernels/cuda/hopper/hopper.h"

namespace weft::cuda::hopper {

bool gemm(Queue, View, View, View, View, GemmOptions) { return false; }
bool linear_add(Queue, View, View, View, View, View) { return false; }
bool linear_swiglu(Queue, View, View, View, View, View) { return false; }
bool linear_swiglu_backward(Queue, View, View, View, View, View, View) { return false; }

}  // namespace weft::cuda::hopper
