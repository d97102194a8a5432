#pragma once

#include "weft/runtime/view.h"

// What a user's own kernel needs, on the CPU or in a .cu file.

/// What cudaStream_t points to.
struct CUstream_st;

namespace weft {

class Device;

/// The stream on which a CUDA device computes.
CUstream_st* compute_stream(Device& device);

/// An element of a view of any type.
WEFT_HOST_DEVICE inline float read_element(const View& view, int64_t row, int64_t col) {
  switch (view.dtype) {
    case DType::f32: return view.row<float>(row)[col];
    case DType::bf16: return to_float(view.row<BFloat16>(row)[col]);
    case DType::i32: return static_cast<float>(view.row<int32_t>(row)[col]);
  }
  __builtin_unreachable();
}

/// Sets an element of a view of any type, or adds to it if the view accumulates.
WEFT_HOST_DEVICE inline void write_element(const View& view, int64_t row, int64_t col, float value) {
  if (view.accumulate) value += read_element(view, row, col);
  switch (view.dtype) {
    case DType::f32: view.row<float>(row)[col] = value; break;
    case DType::bf16: view.row<BFloat16>(row)[col] = to_bfloat16(value); break;
    case DType::i32: view.row<int32_t>(row)[col] = static_cast<int32_t>(value); break;
  }
}

}  // namespace weft
