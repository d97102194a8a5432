#include "weft/dtensor/ops/local_linear.h"

#include <algorithm>

#include "weft/dtensor/quantized.h"

namespace weft::detail {
namespace {

constexpr size_t weight_input(size_t projection) { return 1 + 2 * projection; }
constexpr size_t bias_input(size_t projection) { return 2 + 2 * projection; }

bool all_present(const std::vector<Tensor>& tensors) { return std::ranges::all_of(tensors, &Tensor::operator bool); }

/// The matrices as one, if they follow each other in memory.
Tensor join_matrices(const std::vector<Tensor>& matrices) {
  return all_present(matrices) ? Tensor::join_rows(matrices) : Tensor{};
}

Tensor join_gradients(const std::vector<Tensor>& grads) {
  return all_present(grads) ? Tensor::join_columns(grads) : Tensor{};
}

/// The vectors as one, if they follow each other in memory.
Tensor join_vectors(std::vector<Tensor> vectors) {
  if (!all_present(vectors)) return {};
  for (Tensor& vector : vectors) vector = vector.reshape({vector.size(), 1});
  const Tensor joined = Tensor::join_rows(vectors);
  return joined ? joined.reshape({joined.size()}) : joined;
}

/// Calls emit(gradient of an output, destination) for each projection, or once for them all if both can be joined.
template <class Join, class Emit>
void emit_jointly(const std::vector<Tensor>& grads, const std::vector<Operand>& outs, Join join, Emit emit) {
  std::vector<Tensor> tensors;
  tensors.reserve(outs.size());
  for (const Operand& out : outs) tensors.push_back(out.access == outs[0].access ? out.tensor : Tensor{});
  const Tensor all_grads = join_gradients(grads), all_outs = join(tensors);
  if (all_grads && all_outs) return emit(all_grads, {all_outs, outs[0].access});
  for (size_t i = 0; i < grads.size(); ++i) emit(grads[i], outs[i]);
}

}  // namespace

std::vector<Tensor> rows_of(std::vector<Tensor> tensors, Rows rows) {
  for (Tensor& tensor : tensors) tensor = rows_of(tensor, rows);
  return tensors;
}

LocalLinear::LocalLinear(const OpCall& op, const LinearGroup& group)
    : mesh_(op.mesh()),
      x_(op.input(0)),
      quantized_(group.gemm_dtype != GemmDType::none),
      adapters_(op, group.adapters, weight_input(group.sharding.outputs.size())) {
  for (size_t i = 0; i < group.sharding.outputs.size(); ++i) {
    op.common_type({0, weight_input(i), bias_input(i)});
    weights_.push_back(op.input(weight_input(i)));
    biases_.push_back(op.input(bias_input(i)));
  }
  check_gemm_dtype(group.gemm_dtype, mesh_.device(), x_.dtype());
  all_biases_ = join_vectors(biases_);
}

GemmWeights LocalLinear::gemm_weights() const {
  const std::vector<Tensor> each = quantized_ ? quantized_weights(mesh_, weights_) : weights_;
  return {each, join_matrices(each)};
}

bool LocalLinear::is_joint(const Tensor& all_weights, const std::vector<Tensor>& outputs) const {
  return all_weights && Tensor::join_columns(outputs) &&
         (all_biases_ || std::ranges::none_of(biases_, &Tensor::operator bool));
}

void LocalLinear::allocate_outputs(OpCall& op, LinearGroup& group) const {
  if (weights_.size() == 1) return op.set_output(0, Tensor::empty(mesh_.device(), op.output_shape(0), x_.dtype()));
  Shape shape = op.output_shape(0);
  shape.back() = 0;
  for (const Tensor& weight : weights_) shape.back() += weight.rows();
  const Tensor whole = Tensor::empty(mesh_.device(), shape, x_.dtype());

  const auto gradient = std::make_shared<Tensor>();
  Range columns;
  for (size_t i = 0; i < weights_.size(); ++i) {
    columns = {columns.end, columns.end + weights_[i].rows()};
    const auto hint = [gradient, shape, columns, device = &whole.device(), dtype = whole.dtype(),
                       wanted = op.sharding().outputs[i].gradient](const Layout& layout) {
      if (layout != wanted) return Operand{};
      if (!*gradient) *gradient = Tensor::empty(*device, shape, dtype);
      return write_to(gradient->columns(columns));
    };
    op.set_output(i, whole.columns(columns), hint);
  }

  // Cheap recompute keeps whatever a GEMM writes, and the activation is what it is meant to drop. Adapters add
  // to gate and up after their GEMM, which is too late for an epilogue.
  const std::vector<Sharding::Port>& ports = op.sharding().outputs;
  if (group.epilogue.swiglu && ports[0] == ports[1] && ports[0].layout.partial == 0 &&
      is_joint(join_matrices(weights_), op.outputs()) && !mesh_.device().recorder().capturing_cheap() &&
      adapters_.size() == 0) {
    group.activation = Tensor::empty(mesh_.device(), op.output_shape(0), x_.dtype());
  }
}

void LocalLinear::emit_forward(const GemmWeights& weights, Rows rows, const std::vector<Tensor>& outputs,
                               const Tensor& residual, const Tensor& activation) const {
  const Tensor x = rows_of(x_, rows), all_outputs = Tensor::join_columns(outputs);
  const GemmOptions options{.transpose_b = true, .quantized = quantized_};
  if (activation) {
    emit_kernel(mesh_, gemm_label("linear+swiglu", all_outputs.size(), x.cols()), &Kernels::linear_swiglu,
                {.x = x,
                 .weights = weights.all,
                 .biases = all_biases_,
                 .gate_up = write_to(all_outputs),
                 .out = write_to(activation)});
  } else if (residual) {
    emit_kernel(mesh_, gemm_label("linear+add", outputs[0].size(), x.cols()), &Kernels::linear_add,
                {.x = x, .weight = weights_[0], .bias = biases_[0], .residual = residual, .out = write_to(outputs[0])});
  } else if (is_joint(weights.all, outputs)) {
    emit_gemm(mesh_, "linear", x, weights.all, all_biases_, write_to(all_outputs), options);
  } else {
    for (size_t i = 0; i < weights_.size(); ++i) {
      emit_gemm(mesh_, "linear", x, weights.each[i], biases_[i], write_to(outputs[i]), options);
    }
  }
  adapters_.emit_forward(x, rows, outputs);
}

LinearGradients LocalLinear::output_gradients(OpBackward& back) const {
  std::vector<Tensor> grads(weights_.size());
  for (size_t i = 0; i < grads.size(); ++i) grads[i] = back.has_grad(i) ? back.grad(i) : Tensor{};
  return gradients_from(std::move(grads));
}

LinearGradients LocalLinear::gradients_from(std::vector<Tensor> outputs) const {
  return {std::move(outputs), adapters_.allocate_gradient(), gemm_weights()};
}

void LocalLinear::emit_input_gradient(const LinearGradients& all, Rows rows, Operand out) const {
  const std::vector<Tensor> grads = rows_of(all.outputs, rows);
  if (const Tensor joined = join_gradients(grads); joined && all.weights.all) {
    emit_gemm(mesh_, "linear.grad_input", joined, all.weights.all, {}, out, {.quantized = quantized_});
  } else {
    for (size_t i = 0; i < weights_.size(); ++i) {
      if (!grads[i]) continue;
      emit_gemm(mesh_, "linear.grad_input", grads[i], all.weights.each[i], {}, out, {.quantized = quantized_});
      out.access = Access::accumulate;
    }
  }
  adapters_.emit_input_gradient(grads, rows_of(all.low_rank, rows), out.tensor);
}

std::function<void(Rows)> LocalLinear::input_gradient(OpBackward& back, const LinearGradients& grads) const {
  const bool is_one_product = weights_.size() == 1 && adapters_.size() == 0 && !quantized_;
  if (const Gradient::ProductSink sink = is_one_product ? back.product_sink(0) : nullptr) {
    return [this, sink, grads](Rows rows) { sink(rows_of(grads.outputs[0], rows), weights_[0], rows); };
  }
  return [this, grads, out = back.into(0)](Rows rows) {
    emit_input_gradient(grads, rows, {rows_of(out.tensor, rows), out.access});
  };
}

void LocalLinear::emit_parameter_gradients(OpBackward& back, const LinearGradients& all) const {
  const std::vector<Tensor>& grads = all.outputs;
  adapters_.emit_parameter_gradients(back, x_, grads, all.low_rank);
  std::vector<Operand> weight_grads, bias_grads;
  for (size_t i = 0; i < grads.size(); ++i) {
    weight_grads.push_back(grads[i] ? back.into(weight_input(i)) : Operand{});
    bias_grads.push_back(grads[i] ? back.into(bias_input(i)) : Operand{});
  }
  emit_jointly(grads, bias_grads, join_vectors,
               [&](const Tensor& grad, const Operand& out) { emit_sum(mesh_, grad, out); });
  emit_jointly(grads, weight_grads, join_matrices, [&](const Tensor& grad, const Operand& out) {
    emit_gemm(mesh_, "linear.grad_weight", grad, x_, {}, out, {.transpose_a = true, .quantized = quantized_});
  });
}

}  // namespace weft::detail
