#include "weft/dtensor/ops/embedding.h"

#include <numeric>

#include "weft/dtensor/op.h"
#include "weft/runtime/error.h"

namespace weft {

using namespace detail;

DTensor embedding(const OpArgument& ids, const DTensor& table, int64_t padding_id) {
  check(ids.dtype() == DType::i32, "embedding: ids must be i32, not {}.", name_of(ids.dtype()));
  OpCall op("embedding", embedding_signature(), {ids, table});
  const Tensor column = contiguous(op.mesh(), op.input(0)).reshape({op.input(0).size(), 1});
  const VocabularyShard shard{op.input_range(1, 0).begin, table.shape()[0], padding_id};
  emit_kernel(op.mesh(), "embedding", &Kernels::embedding,
              {column, op.input(1), write_to(op.output(0, op.common_type({1})))}, shard);

  const bool f32_gradient = table.requires_grad() && table.edge().gradient().dtype() == DType::f32;
  return op.finish([=](OpBackward& back) {
    const Tensor& grad = back.grad();
    const Operand out = f32_gradient ? back.into(1) : write_to(back.scratch(1, DType::f32));
    emit_kernel(back.mesh(), "embedding.backward", &Kernels::embedding_backward, {grad, column, out}, shard);
    if (!f32_gradient) back.pass(1, out.tensor);
  })[0];
}

DTensor positions(const DTensor& tokens) {
  OpCall op("positions", {"... s -> ... s"}, {tokens});
  op.note_constant(static_cast<double>(tokens.shape().back()));
  const Range held = op.input_range(0, tokens.ndim() - 1);
  std::vector<int32_t> row(held.size());
  std::iota(row.begin(), row.end(), static_cast<int32_t>(held.begin));
  emit_copy(op.mesh(), Tensor::from_values(op.mesh().device(), {held.size()}, row), write_to(op.output(0, DType::i32)));
  return op.finish()[0];
}

}  // namespace weft
