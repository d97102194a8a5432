#include "weft/dtensor/ops/local_adapters.h"

namespace weft::detail {

LocalAdapters::LocalAdapters(const OpCall& op, const std::vector<AdapterUse>& uses, size_t first_input)
    : mesh_(op.mesh()) {
  if (uses.empty()) return;
  Range span;
  for (const AdapterUse& use : uses) {
    const size_t input = first_input + 2 * adapters_.size();
    op.common_type({0, input, input + 1});
    span = {span.end, span.end + op.input(input).rows()};
    adapters_.push_back({use, input, span, op.input(input + 1)});
  }

  const Tensor x = op.input(0);
  a_ = Tensor::empty(mesh_.device(), {span.end, x.cols()}, x.dtype());
  for (const Adapter& adapter : adapters_) {
    emit_map(mesh_, "lora.scale", formulas::Affine{adapter.scale},
             {op.input(adapter.input), write_to(a_.slice(adapter.span))});
  }
  Shape shape = x.shape();
  shape.back() = span.end;
  h_ = Tensor::empty(mesh_.device(), shape, x.dtype());
}

void LocalAdapters::emit_forward(const Tensor& x, Rows rows, const std::vector<Tensor>& outputs) const {
  if (adapters_.empty()) return;
  const Tensor h = rows_of(h_, rows);
  emit_gemm(mesh_, "lora_a", x, a_, {}, write_to(h), {.transpose_b = true});
  for (const Adapter& adapter : adapters_) {
    emit_gemm(mesh_, "lora_b", h.columns(adapter.span), adapter.b, {}, add_to(outputs[adapter.projection]),
              {.transpose_b = true});
  }
}

Tensor LocalAdapters::allocate_gradient() const {
  return h_ ? Tensor::empty(mesh_.device(), h_.shape(), h_.dtype()) : Tensor{};
}

void LocalAdapters::emit_input_gradient(const std::vector<Tensor>& grads, const Tensor& grad_h,
                                        const Tensor& grad_x) const {
  for (const Adapter& adapter : adapters_) {
    const Operand out = write_to(grad_h.columns(adapter.span));
    if (const Tensor& grad = grads[adapter.projection]) {
      emit_gemm(mesh_, "lora_b.grad_input", grad, adapter.b, {}, out, {});
    } else {
      emit_map(mesh_, "zero", formulas::Fill{}, {out});
    }
  }
  if (grad_h && grad_x) emit_gemm(mesh_, "lora_a.grad_input", grad_h, a_, {}, add_to(grad_x), {});
}

void LocalAdapters::emit_parameter_gradients(OpBackward& back, const Tensor& x, const std::vector<Tensor>& grads,
                                             const Tensor& grad_h) const {
  Tensor grad_a;
  for (const Adapter& adapter : adapters_) {
    const Tensor& grad = grads[adapter.projection];
    if (!grad) continue;
    emit_gemm(mesh_, "lora_b.grad_weight", grad, h_.columns(adapter.span), {}, back.into(adapter.input + 1),
              {.transpose_a = true});
    if (!back.needs(adapter.input)) continue;
    if (!grad_a) {
      grad_a = Tensor::empty(mesh_.device(), a_.shape(), DType::f32);
      emit_gemm(mesh_, "lora_a.grad_weight", grad_h, x, {}, write_to(grad_a), {.transpose_a = true});
    }
    emit_map(mesh_, "lora.scale", formulas::Affine{adapter.scale},
             {grad_a.slice(adapter.span), back.into(adapter.input)});
  }
}

}  // namespace weft::detail
