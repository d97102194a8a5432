#pragma once

#include "weft/kernels/cuda/queue.h"
#include "weft/kernels/kernels.h"

// Our kernels for Hopper GPUs, each with the contract of its namesake in Kernels. They take bf16 matrices of at least
// 64 x 64 whose rows are aligned to 16 bytes, and results whose width is a multiple of 8. For anything else, and on any
// other GPU, they queue nothing and return false.

namespace weft::cuda::hopper {

bool gemm(Queue queue, View a, View b, View bias, View out, GemmOptions options);
bool linear_add(Queue queue, View x, View weight, View bias, View residual, View out);
bool linear_swiglu(Queue queue, View x, View weights, View biases, View gate_up, View out);
bool linear_swiglu_backward(Queue queue, View grad_out, View weight, View gate, View up, View grad_gate, View grad_up);

}  // namespace weft::cuda::hopper
