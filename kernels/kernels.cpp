#include "weft/kernels/kernels.h"

#include <algorithm>

#include "weft/kernels/cpu/cpu_kernels.h"
#include "weft/kernels/cpu/simd.h"
#include "weft/kernels/cuda/cuda_kernels.h"
#include "weft/runtime/error.h"

namespace weft {

using namespace detail;

GemmOperands<> first_rows_of(GemmOperands<> args, GemmOptions options, int64_t rows) {
  args.a.rows = rows;
  (!options.transpose_a ? args.out.rows : options.transpose_b ? args.b.cols : args.b.rows) = rows;
  args.live_rows = {};
  return args;
}

Formula FusedGemm::formula() const {
  switch (epilogue) {
    case Epilogue::none: break;
    case Epilogue::add: return formulas::Add{};
    case Epilogue::swiglu: return formulas::SwiGlu{};
    case Epilogue::swiglu_backward: return formulas::SwiGluBackward{};
  }
  fail("a GEMM without an epilogue has no formula.");
}

std::span<const View> FusedGemm::map_operands() const {
  return {operands.begin(), std::ranges::find_if_not(operands, &View::operator bool)};
}

void Kernels::fused_gemm(const FusedGemm& call) {
  gemm(call.args, call.options);
  if (call.args.out.size() > 0) map(call.formula(), call.map_operands());
}

void Kernels::linear_add(const LinearAddOperands<>& args) {
  fused_gemm({.args = {.a = args.x, .b = args.weight, .bias = args.bias, .out = args.out},
              .options = {.transpose_b = true},
              .epilogue = FusedGemm::Epilogue::add,
              .operands = {args.out, args.residual, args.out}});
}

void Kernels::linear_swiglu(const LinearSwiGluOperands<>& args) {
  View gate = args.gate_up;
  gate.cols = args.out.cols;
  View up = gate;
  up.data = static_cast<std::byte*>(gate.data) + gate.cols * size_of(gate.dtype);
  fused_gemm({.args = {.a = args.x, .b = args.weights, .bias = args.biases, .out = args.gate_up},
              .options = {.transpose_b = true},
              .epilogue = FusedGemm::Epilogue::swiglu,
              .operands = {gate, up, args.out}});
}

void Kernels::linear_swiglu_backward(const LinearSwiGluBackwardOperands<>& args) {
  fused_gemm({.args = {.a = args.grad_out, .b = args.weight, .out = args.grad_gate},
              .epilogue = FusedGemm::Epilogue::swiglu_backward,
              .operands = {args.grad_gate, args.gate, args.up, args.grad_gate, args.grad_up}});
}

std::unique_ptr<Kernels> make_kernels(Device& device, const KernelOptions& options) {
  if (device.kind() == DeviceKind::cuda) return make_cuda_kernels(device, options);
  check(options.threads >= 1, "a rank needs at least 1 thread, not {}.", options.threads);
  cpu::isa();  // Refuses a CPU that can't run the kernels, before any of their code does.
  return std::make_unique<cpu::CpuKernels>(device, options);
}

}  // namespace weft
