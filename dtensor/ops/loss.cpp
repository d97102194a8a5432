#include "weft/dtensor/ops/loss.h"

#include <algorithm>

#include "weft/dtensor/op.h"
#include "weft/dtensor/ops/reshape.h"
#include "weft/dtensor/relocate.h"
#include "weft/runtime/error.h"

namespace weft {
namespace {

/// Enough rows that reading the weight and accumulating its gradient hide behind a chunk's GEMMs.
int64_t chunk_rows(const Device& device) { return device.kind() == DeviceKind::cuda ? 4096 : 512; }

/// This rank's part of a head and its loss.
struct ChunkedHead {
  DeviceMesh mesh;
  Tensor x, weight, targets;
  Tensor total;  ///< The result.
  VocabularyShard shard;
  std::vector<Split> vocabulary_splits;

  /// Emits the loss and, given the gradient of the total, the gradients of x and the weight along with it.
  void emit(const Tensor& grad_total = {}, const Operand& grad_x = {}, Operand grad_weight = {}) const {
    Device& device = mesh.device();
    const Tensor losses = Tensor::empty(device, {x.rows(), 1}, DType::f32);
    const auto chunks = static_cast<int>(std::max<int64_t>(1, ceil_div(x.rows(), chunk_rows(device))));
    for (int chunk = 0; chunk < chunks; ++chunk, grad_weight.access = Access::accumulate) {
      const Range rows = Split{}.piece({0, x.rows()}, chunk, chunks);
      const Tensor logits = Tensor::empty(device, {rows.size(), weight.rows()}, x.dtype());
      emit_gemm(mesh, "head", x.slice(rows), weight, {}, write_to(logits), {.transpose_b = true});
      emit_kernel(mesh, "cross_entropy", &Kernels::cross_entropy,
                  {logits, targets.slice(rows), gather_statistics(logits, targets.slice(rows)), grad_total,
                   write_to(losses.slice(rows)), write_to(grad_total ? logits : Tensor{})},
                  shard);
      if (grad_x.tensor)
        emit_gemm(mesh, "head.grad_input", logits, weight, {}, {grad_x.tensor.slice(rows), grad_x.access}, {});
      emit_gemm(mesh, "head.grad_weight", logits, x.slice(rows), {}, grad_weight, {.transpose_a = true});
    }
    // Every vocabulary shard has the whole loss, but the result is partial over them, so only the first may count it.
    const Tensor sum = Tensor::empty(device, {}, DType::f32);
    emit_sum(mesh, losses, write_to(sum));
    const bool counts = is_first_on(mesh, Layout{{vocabulary_splits}}.sharded());
    emit_map(mesh, "keep_on_first", formulas::KeepIf{counts}, {sum, write_to(total)});
  }

  Tensor gather_statistics(const Tensor& logits, const Tensor& chunk_targets) const {
    const Tensor local = Tensor::empty(mesh.device(), {logits.rows(), 3}, DType::f32);
    emit_kernel(mesh, "logit_statistics", &Kernels::logit_statistics, {logits, chunk_targets, write_to(local)}, shard);
    Move move{local, local.shape(), Layout::replicated(2), Layout::replicated(2)};
    for (const Split& split : vocabulary_splits) {
      move.from.dims[0].push_back({split.axis});
      move.shape[0] *= mesh.shape()[split.axis].size;
    }
    return relocate(mesh, move);
  }
};

DTensor count_targets(const DTensor& targets) {
  OpCall op("count_targets", {"... -> "}, {targets});
  const Tensor counted = Tensor::empty(op.mesh().device(), op.input(0).shape(), DType::f32);
  emit_map(op.mesh(), "is_counted", formulas::IsCounted{}, {op.input(0), write_to(counted)});
  emit_sum(op.mesh(), counted, write_to(op.output(0, DType::f32)));
  return op.finish()[0];
}

}  // namespace

Loss linear_cross_entropy(const DTensor& x, const DTensor& weight, const DTensor& targets) {
  check(targets.dtype() == DType::i32, "linear_cross_entropy: targets must be i32, not {}.", name_of(targets.dtype()));
  check(x.ndim() > 0, "linear_cross_entropy: x must have rows, but is a scalar.");
  OpCall op("linear_cross_entropy", {.factors = "t d, v d, t -> ", .whole = "d", .weights = {1}},
            {reshape(x, {-1, x.shape().back()}), weight, flatten(targets)});
  op.common_type({0, 1});
  const ChunkedHead head{.mesh = op.mesh(),
                         .x = op.input(0),
                         .weight = op.input(1),
                         .targets = contiguous(op.mesh(), op.input(2)).reshape({op.input(2).size(), 1}),
                         .total = op.output(0, DType::f32),
                         .shard = {op.input_range(1, 0).begin, weight.shape()[0]},
                         .vocabulary_splits = op.sharding().inputs[1].layout.dims[0]};
  head.emit();
  // Backward needs the logits again, and gets the loss with them. It puts that in place of the forward pass's, which
  // a recording then drops as dead code if nothing has read it: a training step computes the logits once.
  const DTensor sum = op.finish([head](OpBackward& back) {
    head.mesh.device().recorder().allocate(head.total.buffer());
    const Tensor& grad_total = back.grad();
    const Operand grad_x = back.into(0);
    head.emit(grad_total, grad_x, back.into(1));
  })[0];
  return {sum, count_targets(targets)};
}

}  // namespace weft
