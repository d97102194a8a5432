#pragma once

#include <string>
#include <type_traits>
#include <vector>

#include "weft/kernels/kernels.h"
#include "weft/mesh/device_mesh.h"
#include "weft/runtime/recorder.h"

// Kernel calls on local tensors, as instructions. Operands say what is read and written, so nothing else has to.

namespace weft {

/// What a kernel's instruction is called, and what sort of work it is.
struct KernelLabel {
  KernelLabel(const char* name) : name(name) {}
  KernelLabel(const char* name, InstructionKind kind, double flops) : name(name), kind(kind), flops(flops) {}

  const char* name;
  InstructionKind kind = InstructionKind::rowwise;
  double flops = 0;
  double expected_share = 1;  ///< As in an Action.
  bool quantized = false;     ///< Likewise.
};

/// The label of a matrix product with `outputs` elements, each of which is a sum of `depth` products.
inline KernelLabel gemm_label(const char* name, int64_t outputs, int64_t depth) {
  return {name, InstructionKind::gemm, 2.0 * static_cast<double>(outputs) * static_cast<double>(depth)};
}

/// Emits a call of `kernel` on the views of `operands`, followed by the `options`.
template <template <class> class Operands, class... Options>
void emit_kernel(const DeviceMesh& mesh, KernelLabel label, void (Kernels::*kernel)(const Operands<View>&, Options...),
                 const std::type_identity_t<Operands<Operand>>& operands, std::type_identity_t<Options>... options) {
  const auto run = [&kernels = mesh.kernels(), kernel, options...](std::span<const View> views) {
    (kernels.*kernel)(from_flat<Operands>(views), options...);
  };
  mesh.device().recorder().emit(
      {label.name, run, label.kind, label.flops, nullptr, label.expected_share, label.quantized}, operands.flat(),
      operands.names());
}

void emit_map(const DeviceMesh& mesh, const char* name, const Formula& formula, const std::vector<Operand>& operands);

/// Converts, broadcasts and accumulates as needed. Does nothing if `to` is absent.
void emit_copy(const DeviceMesh& mesh, const Tensor& from, const Operand& to);

/// Does nothing if `out` is absent.
void emit_gemm(const DeviceMesh& mesh, const char* name, const Tensor& a, const Tensor& b, const Tensor& bias,
               const Operand& out, GemmOptions options);

/// Sums `in` down to the shape of `out`: a row, a column or one element. Does nothing if `out` is absent.
void emit_sum(const DeviceMesh& mesh, const Tensor& in, const Operand& out, SumOptions options = {});

/// A new contiguous tensor with the values of `tensor`.
Tensor clone(const DeviceMesh& mesh, const Tensor& tensor);
/// `tensor` itself, unless it is a view of columns.
Tensor contiguous(const DeviceMesh& mesh, const Tensor& tensor);

}  // namespace weft
