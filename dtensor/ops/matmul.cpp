#include "weft/dtensor/ops/matmul.h"

#include "weft/dtensor/op.h"
#include "weft/dtensor/ops/dimensions.h"
#include "weft/dtensor/ops/rearrange.h"
#include "weft/dtensor/ops/reshape.h"
#include "weft/runtime/error.h"

namespace weft {

using namespace detail;

namespace {

/// One of the `count` matrices that `stack` has, one below the other.
View matrix_of(View stack, int64_t index, int64_t count) {
  stack.rows /= count;
  stack.data = stack.row<std::byte>(index * stack.rows * size_of(stack.dtype));
  return stack;
}

/// A GEMM for each of `count` matrices, as one instruction.
void emit_gemms(const DeviceMesh& mesh, const char* name, int64_t count, const Tensor& a, const Tensor& b,
                const Operand& out, GemmOptions options) {
  if (!out.tensor) return;
  const auto run = [&kernels = mesh.kernels(), count, options](std::span<const View> views) {
    for (int64_t i = 0; i < count; ++i) {
      kernels.gemm({.a = matrix_of(views[0], i, count),
                    .b = matrix_of(views[1], i, count),
                    .out = matrix_of(views[3], i, count)},
                   options);
    }
  };
  const GemmOperands<Operand> operands{.a = a, .b = b, .out = out};
  mesh.device().recorder().emit({name, run, InstructionKind::gemm, gemm_label(name, a.size(), out.tensor.cols()).flops},
                                operands.flat(), operands.names());
}

/// `b` is one matrix, or has the leading dimensions of `a`.
DTensor multiply_stacks(const DTensor& a, const DTensor& b) {
  const bool batched = b.ndim() > 2;
  OpCall op(
      "matmul",
      batched ? Signature{"... m k, ... k n -> ... m n"} : Signature{.factors = "... k, k n -> ... n", .weights = {1}},
      {a, b});
  const Tensor left = op.input(0), right = op.input(1);
  const int64_t count = product(std::span(right.shape()).first(b.ndim() - 2));
  emit_gemms(op.mesh(), "matmul", count, left, right, write_to(op.output(0, op.common_type({0, 1}))), {});
  return op.finish([=](OpBackward& back) {
    emit_gemms(back.mesh(), "matmul.grad_left", count, back.grad(), right, back.into(0), {.transpose_b = true});
    emit_gemms(back.mesh(), "matmul.grad_right", count, left, back.grad(), back.into(1), {.transpose_a = true});
  })[0];
}

Shape leading_dims(const DTensor& x, size_t dropped) { return {x.shape().begin(), x.shape().end() - dropped}; }

DTensor with_batch(const DTensor& x, Shape batch) {
  batch.insert(batch.end(), x.shape().end() - 2, x.shape().end());
  return broadcast_to(x, batch);
}

}  // namespace

DTensor matmul(const OpArgument& a, const DTensor& b) {
  check(a.ndim() > 0 && b.ndim() > 0 && a.shape().back() == b.shape()[b.ndim() > 1 ? b.ndim() - 2 : 0],
        "matmul: the rows of {} and the columns of {} must have one length.", describe_shape(a), describe_shape(b));
  if (b.ndim() == 1) return reshape(multiply_stacks(a, reshape(b, {b.shape()[0], 1})), leading_dims(a, 1));
  if (b.ndim() == 2) return multiply_stacks(a, b);
  if (a.ndim() == 1) return matmul(transpose(b), a);
  const Shape batch = broadcast_shapes("matmul", leading_dims(a, 2), leading_dims(b, 2));
  const DTensor left = with_batch(a, batch);
  return multiply_stacks(left, with_batch(b, batch));
}

}  // namespace weft
