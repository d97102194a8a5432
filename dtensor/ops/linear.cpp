#include "weft/dtensor/ops/linear.h"

#include <algorithm>

#include "weft/dtensor/op.h"

namespace weft {
namespace {

// An OpCall's inputs are x, then each projection's weight and bias.
constexpr size_t weight_input(size_t projection) { return 1 + 2 * projection; }
constexpr size_t bias_input(size_t projection) { return 2 + 2 * projection; }

/// The vectors as one, if they follow each other in memory.
Tensor join_vectors(std::vector<Tensor> vectors) {
  if (!std::ranges::all_of(vectors, &Tensor::operator bool)) return {};
  for (Tensor& vector : vectors) vector = vector.reshape({vector.size(), 1});
  const Tensor joined = Tensor::join_rows(vectors);
  return joined ? joined.reshape({joined.size()}) : joined;
}

/// Makes the outputs, and in due course their gradients, neighbouring columns of one tensor.
std::vector<Tensor> allocate_outputs(OpCall& op, const std::vector<Tensor>& weights) {
  if (weights.size() == 1) return {op.output(0)};
  Shape shape = op.output_shape(0);
  shape.back() = 0;
  for (const Tensor& weight : weights) shape.back() += weight.rows();
  const Tensor whole = Tensor::empty(op.mesh().device(), shape, op.input(0).dtype());

  std::vector<Tensor> outputs;
  const auto gradient = std::make_shared<Tensor>();
  Range columns;
  for (size_t i = 0; i < weights.size(); ++i) {
    columns = {columns.end, columns.end + weights[i].rows()};
    const auto home = [gradient, shape, columns, device = &whole.device(), dtype = whole.dtype(),
                       wanted = op.sharding().outputs[i].gradient](const Layout& layout) {
      if (layout != wanted) return Operand{};
      if (!*gradient) *gradient = Tensor::empty(*device, shape, dtype);
      return write_to(gradient->columns(columns));
    };
    op.set_output(i, outputs.emplace_back(whole.columns(columns)), home);
  }
  return outputs;
}

void emit_input_gradient(OpBackward& back, const std::vector<Tensor>& grads, const std::vector<Tensor>& weights) {
  Operand grad_x = back.into(0);
  const Tensor all_grads = Tensor::join_columns(grads), all_weights = Tensor::join_rows(weights);
  if (all_grads && all_weights)
    return emit_gemm(back.mesh(), "linear.grad_input", all_grads, all_weights, {}, grad_x, {});
  for (size_t i = 0; i < weights.size(); ++i, grad_x.access = Access::accumulate) {
    emit_gemm(back.mesh(), "linear.grad_input", grads[i], weights[i], {}, grad_x, {});
  }
}

void emit_weight_gradients(OpBackward& back, const std::vector<Tensor>& grads, const Tensor& x) {
  const auto emit = [&](const Tensor& grad, const Operand& out) {
    emit_gemm(back.mesh(), "linear.grad_weight", grad, x, {}, out, {.transpose_a = true});
  };
  std::vector<Operand> outs;
  std::vector<Tensor> tensors;
  for (size_t i = 0; i < grads.size(); ++i) {
    const Operand& out = outs.emplace_back(back.into(weight_input(i)));
    if (out.tensor && out.access == outs[0].access) tensors.push_back(out.tensor);
    emit_sum(back.mesh(), grads[i], back.into(bias_input(i)));
  }
  const Tensor all_grads = Tensor::join_columns(grads);
  const Tensor all_outs = tensors.size() == outs.size() ? Tensor::join_rows(tensors) : Tensor{};
  if (all_grads && all_outs) return emit(all_grads, {all_outs, outs[0].access});
  for (size_t i = 0; i < grads.size(); ++i) emit(grads[i], outs[i]);
}

std::vector<DTensor> project(const Sharding& sharding, const std::vector<DTensor>& inputs) {
  OpCall op("linear", sharding, inputs);
  const Tensor x = op.input(0);
  std::vector<Tensor> weights, biases;
  for (size_t i = 0; i < sharding.outputs.size(); ++i) {
    op.common_type({0, weight_input(i), bias_input(i)});
    weights.push_back(op.input(weight_input(i)));
    biases.push_back(op.input(bias_input(i)));
  }

  const std::vector<Tensor> outputs = allocate_outputs(op, weights);
  const auto emit = [&](const Tensor& weight, const Tensor& bias, const Tensor& out) {
    emit_gemm(op.mesh(), "linear", x, weight, bias, write_to(out), {.transpose_b = true});
  };
  const Tensor all_weights = Tensor::join_rows(weights), all_biases = join_vectors(biases);
  const Tensor all_outputs = Tensor::join_columns(outputs);
  if (all_weights && all_outputs && (all_biases || std::ranges::none_of(biases, &Tensor::operator bool))) {
    emit(all_weights, all_biases, all_outputs);
  } else {
    for (size_t i = 0; i < weights.size(); ++i) emit(weights[i], biases[i], outputs[i]);
  }

  return op.finish([x, weights](OpBackward& back) {
    std::vector<Tensor> grads;
    grads.reserve(weights.size());
    for (size_t i = 0; i < weights.size(); ++i) grads.push_back(back.grad(i));
    emit_input_gradient(back, grads, weights);
    emit_weight_gradients(back, grads, x);
  });
}

}  // namespace

std::vector<DTensor> linear(const DTensor& x, const std::vector<LinearWeights>& projections) {
  std::vector<DTensor> results, inputs;
  Sharding joint;
  const auto flush = [&] {
    if (inputs.empty()) return;
    std::ranges::move(project(std::exchange(joint, {}), std::exchange(inputs, {})), std::back_inserter(results));
  };
  for (const auto& [weight, bias] : projections) {
    const Sharding own =
        propagate("linear", {.factors = "... i, o i, o -> ... o", .weights = {1}, .addends = {2}, .optional = {2}},
                  std::vector{x, weight, bias});
    if (!inputs.empty() && own.inputs[0] != joint.inputs[0]) flush();
    if (inputs.empty()) {
      inputs.push_back(x);
      joint.inputs.push_back(own.inputs[0]);
    }
    inputs.insert(inputs.end(), {weight, bias});
    joint.inputs.insert(joint.inputs.end(), {own.inputs[1], own.inputs[2]});
    joint.outputs.push_back(own.outputs[0]);
  }
  flush();
  return results;
}

DTensor linear(const DTensor& x, const DTensor& weight, const DTensor& bias) {
  return linear(x, std::vector<LinearWeights>{{weight, bias}})[0];
}

}  // namespace weft
