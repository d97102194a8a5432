#pragma once

#include "weft/runtime/dtype.h"

namespace weft {

/// What a kernel sees of a tensor: a row-major matrix in device memory, aligned to its element type only.
/// It may have no rows or no columns. A default View stands for an optional operand that is absent.
struct View {
  void* data = nullptr;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t stride = 0;  ///< Elements from one row to the next.
  DType dtype = DType::f32;
  bool accumulate = false;  ///< On an output: add to what is there. Otherwise the old contents are never read.

  WEFT_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  WEFT_HOST_DEVICE int64_t size() const { return rows * cols; }

  template <class T>
  WEFT_HOST_DEVICE T* row(int64_t index) const {
    return static_cast<T*>(data) + index * stride;
  }
};

}  // namespace weft
