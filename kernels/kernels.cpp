#include "weft/kernels/kernels.h"

#include <array>

#include "weft/kernels/cpu/cpu_kernels.h"
#include "weft/kernels/cpu/simd.h"
#include "weft/kernels/cuda/cuda_kernels.h"
#include "weft/runtime/error.h"

namespace weft {

void Kernels::linear_add(View x, View weight, View bias, View residual, View out) {
  gemm(x, weight, bias, out, {.transpose_b = true});
  map(formulas::Add{}, std::array{out, residual, out});
}

void Kernels::linear_swiglu(View x, View weights, View biases, View gate_up, View out) {
  gemm(x, weights, biases, gate_up, {.transpose_b = true});
  View gate = gate_up;
  gate.cols = out.cols;
  View up = gate;
  up.data = static_cast<std::byte*>(gate.data) + gate.cols * size_of(gate.dtype);
  map(formulas::SwiGlu{}, std::array{gate, up, out});
}

void Kernels::linear_swiglu_backward(View grad_out, View weight, View gate, View up, View grad_gate, View grad_up) {
  gemm(grad_out, weight, {}, grad_gate, {});
  map(formulas::SwiGluBackward{}, std::array{grad_gate, gate, up, grad_gate, grad_up});
}

void Kernels::sum_layer_norm(View terms, View residual, View weight, View bias, View total, View out, View means,
                             View inverse_rms, NormOptions options) {
  sum(terms, {total.data, 1, total.size(), total.size(), total.dtype}, {});
  layer_norm(total, residual, weight, bias, total, out, means, inverse_rms, options);
}

std::unique_ptr<Kernels> make_kernels(Device& device, const KernelOptions& options) {
  if (device.kind() == DeviceKind::cuda) {
    std::unique_ptr<Kernels> kernels = make_cuda_kernels(device, options);
    kernels->wants_fusion = fuses(device.kind(), options);
    return kernels;
  }
  check(options.threads >= 1, "a rank needs at least 1 thread, not {}.", options.threads);
  cpu::isa();  // Refuses a CPU that can't run the kernels, before any of their code does.
  return std::make_unique<cpu::CpuKernels>(device, options);
}

}  // namespace weft
