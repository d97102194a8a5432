#pragma once

#include <functional>

#include "weft/dtensor/emit.h"

// Weights in 8 bits, as Kernels::quantize makes them.
//
// An op that multiplies in 8 bits takes an ordinary bf16 weight, and rounds it. But a parameter may be at hand in 8
// bits alone, because FSDP gathered it so or because it is frozen. The op then gets a placeholder, which has the
// weight's shape and its place on the tape, and leads to the rounded rows. Both ways give the same result.

namespace weft::detail {

inline GemmDType gemm_dtype_of(DeviceKind device) {
  return device == DeviceKind::cuda ? GemmDType::fp8 : GemmDType::int8;
}

/// Throws unless a device of this kind multiplies in `format`, and the other operands are bf16.
void check_gemm_dtype(GemmDType format, const Device& device, DType compute);

/// Of a weight's rounded rows.
Shape quantized_shape(Shape shape);

/// A placeholder for the bf16 weight of `shape` whose rounded rows are `rows`.
Tensor placeholder_for_quantized(const Tensor& rows, Shape shape);
/// The rows behind such a placeholder. Null for any other tensor.
Tensor quantized_behind(const Tensor& weight);

/// The rounded rows of each weight: those behind it, or else new ones, which lie side by side if they are equally long.
std::vector<Tensor> quantized_weights(const DeviceMesh& mesh, const std::vector<Tensor>& weights);

void emit_quantize(const DeviceMesh& mesh, const Tensor& weight, const Tensor& rows);
/// A new bf16 tensor with the rounded values of a placeholder.
Tensor dequantized(const DeviceMesh& mesh, const Tensor& weight);

/// Calls `write` to fill `weight`. For a placeholder it fills a temporary, which is then rounded into place.
void overwrite_weight(const DeviceMesh& mesh, const Tensor& weight, const std::function<void(const Tensor&)>& write);

}  // namespace weft::detail
