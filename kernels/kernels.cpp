#include "weft/kernels/kernels.h"

#include <array>

#include "weft/kernels/cpu/cpu_kernels.h"
#include "weft/kernels/cpu/simd.h"
#include "weft/kernels/cuda/cuda_kernels.h"
#include "weft/runtime/error.h"

namespace weft {

void Kernels::linear_add(const LinearAddOperands<>& args) {
  gemm({.a = args.x, .b = args.weight, .bias = args.bias, .out = args.out}, {.transpose_b = true});
  map(formulas::Add{}, std::array{args.out, args.residual, args.out});
}

void Kernels::linear_swiglu(const LinearSwiGluOperands<>& args) {
  gemm({.a = args.x, .b = args.weights, .bias = args.biases, .out = args.gate_up}, {.transpose_b = true});
  View gate = args.gate_up;
  gate.cols = args.out.cols;
  View up = gate;
  up.data = static_cast<std::byte*>(gate.data) + gate.cols * size_of(gate.dtype);
  map(formulas::SwiGlu{}, std::array{gate, up, args.out});
}

void Kernels::linear_swiglu_backward(const LinearSwiGluBackwardOperands<>& args) {
  gemm({.a = args.grad_out, .b = args.weight, .out = args.grad_gate}, {});
  map(formulas::SwiGluBackward{}, std::array{args.grad_gate, args.gate, args.up, args.grad_gate, args.grad_up});
}

std::unique_ptr<Kernels> make_kernels(Device& device, const KernelOptions& options) {
  if (device.kind() == DeviceKind::cuda) return make_cuda_kernels(device, options);
  check(options.threads >= 1, "a rank needs at least 1 thread, not {}.", options.threads);
  cpu::isa();  // Refuses a CPU that can't run the kernels, before any of their code does.
  return std::make_unique<cpu::CpuKernels>(device, options);
}

}  // namespace weft
