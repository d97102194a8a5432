#include "weft/dtensor/ops/activation.h"

#include "weft/dtensor/op.h"
#include "weft/dtensor/ops/dimensions.h"
#include "weft/dtensor/ops/pointwise.h"
#include "weft/dtensor/ops/rearrange.h"
#include "weft/dtensor/ops/swiglu.h"
#include "weft/dtensor/relocate.h"

namespace weft {

using namespace detail;

namespace {

template <class Cdf>
DTensor gelu_with(const DTensor& x) {
  const Pointwise op{"gelu", formulas::Gelu<Cdf>{}, "gelu.backward", {{formulas::GeluBackward<Cdf>{}, {0}}}};
  return apply_pointwise(op, {x}, DType::f32, float_type_for(x));
}

/// A row for each row of `in`: its largest element, and its sum of exp(element - largest).
Tensor row_statistics(const DeviceMesh& mesh, const Tensor& in) {
  const Tensor any_targets = Tensor::empty(mesh.device(), {in.rows(), 1}, DType::i32);
  const Tensor statistics = Tensor::empty(mesh.device(), {in.rows(), 3}, DType::f32);
  // The kernel skips the rows whose target is ignored.
  emit_map(mesh, "fill", formulas::Fill{}, {write_to(any_targets)});
  emit_kernel(mesh, "logit_statistics", &Kernels::logit_statistics,
              {.logits = in, .targets = any_targets, .statistics = write_to(statistics)},
              VocabularyShard{0, std::max<int64_t>(in.cols(), 1)});
  return statistics.columns({0, 2});
}

Tensor column_of(const Tensor& matrix, int64_t col) { return matrix.columns({col, col + 1}); }

/// The same two columns for whole rows, of which `in` is this rank's part under `splits`.
std::pair<Tensor, Tensor> merged_statistics(const DeviceMesh& mesh, const Tensor& in,
                                            const std::vector<Split>& splits) {
  const Tensor all = gather_side_by_side(mesh, {row_statistics(mesh, in)}, splits)[0];
  Tensor largest = column_of(all, 0), total = column_of(all, 1);
  for (int64_t col = 2; col < all.cols(); col += 2) {
    const Tensor merged = Tensor::empty(mesh.device(), {in.rows(), 2}, DType::f32);
    emit_map(mesh, "merge_statistics", formulas::MergeLogits{},
             {largest, total, column_of(all, col), column_of(all, col + 1), write_to(column_of(merged, 0)),
              write_to(column_of(merged, 1))});
    largest = column_of(merged, 0);
    total = column_of(merged, 1);
  }
  return {largest, total};
}

}  // namespace

DTensor gelu(const OpArgument& x, Gelu form) {
  return form == Gelu::tanh ? gelu_with<formulas::TanhCdf>(x) : gelu_with<formulas::NormalCdf>(x);
}

DTensor swiglu(const OpArgument& gate, const DTensor& up) { return finish_swiglu(gate, up, {}); }

DTensor softmax(const OpArgument& x, int dim) {
  if (dim_index("softmax", dim, x.ndim()) + 1 != x.ndim()) return transpose(softmax(transpose(x, dim, -1)), dim, -1);
  OpCall op("softmax", {.factors = "... d -> ... d", .whole = "d"}, {x});
  const DeviceMesh& mesh = op.mesh();
  const Tensor in = op.input(0), out = op.output(0, op.common_type({0}));
  const Tensor statistics = row_statistics(mesh, in);
  emit_map(mesh, "softmax", formulas::Softmax{},
           {in, column_of(statistics, 0), column_of(statistics, 1), write_to(out)});

  return op.finish([out](OpBackward& back) {
    const Tensor terms = Tensor::empty(out.device(), out.shape(), DType::f32);
    const Tensor expected = Tensor::empty(out.device(), {out.rows(), 1}, DType::f32);
    emit_map(back.mesh(), "multiply", formulas::Multiply{}, {back.grad(), out, write_to(terms)});
    emit_sum(back.mesh(), terms, write_to(expected));
    emit_map(back.mesh(), "softmax.backward", formulas::SoftmaxBackward{}, {back.grad(), out, expected, back.into(0)});
  })[0];
}

DTensor log_softmax(const OpArgument& x, int dim) {
  if (dim_index("log_softmax", dim, x.ndim()) + 1 != x.ndim()) {
    return transpose(log_softmax(transpose(x, dim, -1)), dim, -1);
  }
  OpCall op("log_softmax", {"... d -> ... d"}, {x});
  // The elements of a row meet, so a pipeline must not cut that dimension into micro-batches.
  op.note_constant(static_cast<double>(x.shape().back()));
  const DeviceMesh& mesh = op.mesh();
  const Tensor in = op.input(0), out = op.output(0, op.common_type({0}));
  const std::vector<Split> splits = op.inputs()[0].layout().dims.back();
  const auto [largest, total] = merged_statistics(mesh, in, splits);
  const Tensor log_total = Tensor::empty(mesh.device(), total.shape(), DType::f32);
  emit_map(mesh, "log", formulas::Function{formulas::Function::Kind::log}, {total, write_to(log_total)});
  emit_map(mesh, "log_softmax", formulas::LogSoftmax{}, {in, largest, log_total, write_to(out)});

  return op.finish([out, splits](OpBackward& back) {
    const Tensor own = Tensor::empty(out.device(), {out.rows(), 1}, DType::f32);
    emit_sum(back.mesh(), back.grad(), write_to(own));
    const Layout whole = Layout::replicated(2), partial{whole.dims, Layout{{splits}}.sharded()};
    const Tensor sums = relocate(back.mesh(), Move{own, own.shape(), partial, whole});
    emit_map(back.mesh(), "log_softmax.backward", formulas::LogSoftmaxBackward{},
             {back.grad(), out, sums, back.into(0)});
  })[0];
}

}  // namespace weft
