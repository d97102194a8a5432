#include "weft/dtensor/emit.h"

namespace weft {

void emit_map(const DeviceMesh& mesh, const char* name, const Formula& formula, const std::vector<Operand>& operands) {
  const auto run = [&kernels = mesh.kernels(), formula](std::span<const View> views) { kernels.map(formula, views); };
  mesh.device().recorder().emit({name, run, InstructionKind::elementwise}, operands);
}

void emit_copy(const DeviceMesh& mesh, const Tensor& from, const Operand& to) {
  if (to.tensor)
    emit_map(mesh, to.access == Access::accumulate ? "accumulate" : "copy", formulas::Identity{}, {from, to});
}

void emit_gemm(const DeviceMesh& mesh, const char* name, const Tensor& a, const Tensor& b, const Tensor& bias,
               const Operand& out, GemmOptions options) {
  if (!out.tensor) return;
  const int64_t depth = options.transpose_a ? a.rows() : a.cols();
  KernelLabel label = gemm_label(name, out.tensor.size(), depth);
  label.quantized = options.quantized;
  emit_kernel(mesh, label, &Kernels::gemm, {.a = a, .b = b, .bias = bias, .out = out}, options);
}

void emit_sum(const DeviceMesh& mesh, const Tensor& in, const Operand& out, SumOptions options) {
  if (!out.tensor) return;
  if (out.tensor.dtype() == DType::i32) return emit_kernel(mesh, "count", &Kernels::count, {.in = in, .out = out}, {});
  emit_kernel(mesh, options.squares ? "sum_of_squares" : "sum", &Kernels::sum, {.in = in, .out = out}, options);
}

Tensor clone(const DeviceMesh& mesh, const Tensor& tensor) {
  Tensor copy = Tensor::empty(mesh.device(), tensor.shape(), tensor.dtype());
  emit_copy(mesh, tensor, write_to(copy));
  return copy;
}

Tensor contiguous(const DeviceMesh& mesh, const Tensor& tensor) {
  return tensor.contiguous() ? tensor : clone(mesh, tensor);
}

}  // namespace weft
