#include "weft/dtensor/quantized.h"

#include "weft/runtime/error.h"

namespace weft::detail {

void check_gemm_dtype(GemmDType format, const Device& device, DType compute) {
  if (format == GemmDType::none) return;
  const GemmDType own = gemm_dtype_of(device.kind());
  check(format == own, "products in {} don't run on {}, whose 8-bit type is {}.", name_of(format),
        device.kind() == DeviceKind::cuda ? "CUDA" : "the CPU", name_of(own));
  check(compute == DType::bf16, "products in {} need bf16 as the compute type, not {}.", name_of(format),
        name_of(compute));
}

Shape quantized_shape(Shape shape) {
  shape.back() = quantized_cols(shape.back());
  return shape;
}

Tensor placeholder_for_quantized(const Tensor& rows, Shape shape) {
  Tensor weight = Tensor::placeholder(rows.device(), std::move(shape), rows.dtype());
  weight.buffer()->quantized = std::make_shared<Tensor>(rows);
  return weight;
}

Tensor quantized_behind(const Tensor& weight) {
  const std::shared_ptr<const Tensor>& rows = weight.buffer()->quantized;
  if (!rows) return {};
  check(rows->shape() == quantized_shape(weight.shape()) && weight.contiguous(),
        "a weight that is at hand only in 8 bits can't be sliced or reshaped; Parameter::value gives it in bf16.");
  return *rows;
}

std::vector<Tensor> quantized_weights(const DeviceMesh& mesh, const std::vector<Tensor>& weights) {
  std::vector<Tensor> result;
  int64_t size = 0;
  for (const Tensor& weight : weights) {
    if (!result.emplace_back(quantized_behind(weight))) size += product(quantized_shape(weight.shape()));
  }
  Tensor slab;
  Range span;
  for (size_t i = 0; i < weights.size(); ++i) {
    if (result[i]) continue;
    if (!slab) slab = Tensor::empty(mesh.device(), {size}, DType::bf16);
    const Shape shape = quantized_shape(weights[i].shape());
    span = {span.end, span.end + product(shape)};
    result[i] = slab.slice(span).reshape(shape);
    emit_quantize(mesh, weights[i], result[i]);
  }
  return result;
}

void emit_quantize(const DeviceMesh& mesh, const Tensor& weight, const Tensor& rows) {
  emit_kernel(mesh, "quantize", &Kernels::quantize, {.in = weight, .out = write_to(rows)});
}

Tensor dequantized(const DeviceMesh& mesh, const Tensor& weight) {
  Tensor values = Tensor::empty(mesh.device(), weight.shape(), weight.dtype());
  emit_kernel(mesh, "dequantize", &Kernels::dequantize, {.in = quantized_behind(weight), .out = write_to(values)});
  return values;
}

void overwrite_weight(const DeviceMesh& mesh, const Tensor& weight, const std::function<void(const Tensor&)>& write) {
  const Tensor rows = quantized_behind(weight);
  if (!rows) return write(weight);
  const Tensor values = Tensor::empty(mesh.device(), weight.shape(), weight.dtype());
  write(values);
  emit_quantize(mesh, values, rows);
  ++weight.buffer()->writes;
}

}  // namespace weft::detail
