#pragma once

#include <memory>
#include <span>
#include <vector>

#include "weft/runtime/buffer.h"
#include "weft/runtime/device.h"
#include "weft/runtime/shape.h"
#include "weft/runtime/view.h"

namespace weft {

/// One rank's array: a cheap handle to part of a buffer. The last dimension is contiguous, and all the others
/// together form rows that are a fixed stride apart.
class Tensor {
 public:
  Tensor() = default;

  /// Uninitialised. Inside a recording it lives in the program's arena, from its first use to its last.
  static Tensor empty(Device& device, Shape shape, DType dtype);
  /// A shape and a type with no memory, standing for a tensor that another rank has.
  static Tensor placeholder(Device& device, Shape shape, DType dtype) { return {device, std::move(shape), dtype}; }
  /// Zeroed now, and kept for as long as a handle to it, also when made inside a recording.
  static Tensor zeros(Device& device, Shape shape, DType dtype);
  /// Like `zeros`, but holding `values`, rounded to `dtype`.
  static Tensor from_values(Device& device, Shape shape, std::span<const float> values, DType dtype = DType::f32);
  static Tensor from_values(Device& device, Shape shape, std::span<const int32_t> values);

  explicit operator bool() const { return buffer_ != nullptr; }
  Device& device() const { return *buffer_->device; }
  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  int64_t size() const { return product(shape_); }
  int64_t rows() const { return shape_.empty() ? 1 : product(std::span(shape_).first(shape_.size() - 1)); }
  int64_t cols() const { return shape_.empty() ? 1 : shape_.back(); }
  int64_t stride() const { return stride_; }
  /// False for any view of columns, however many: the answer is then the same on ranks that hold different shards.
  bool contiguous() const { return contiguous_; }

  /// Views of the same memory. `reshape` needs a contiguous tensor unless the last dimension stays as it is.
  Tensor reshape(Shape shape) const;
  Tensor slice(Range first_dimension) const;
  Tensor columns(Range last_dimension) const;
  /// A range of any dimension, as a matrix. Unless it is the last, the tensor must be contiguous.
  Tensor section(size_t dim, Range range) const;
  /// A vector of `elements` that begins where this contiguous tensor does, and may run past its end. It is null if the
  /// buffer ends sooner.
  Tensor extended(int64_t elements) const;

  /// One matrix over `parts` where they follow each other in a buffer, as rows or as columns; else a null tensor.
  static Tensor join_rows(std::span<const Tensor> parts);
  static Tensor join_columns(std::span<const Tensor> parts);

  /// Overwrites a contiguous tensor from the host, at once: the copy is never part of a recording.
  void set_values(std::span<const float> values) const;
  void set_values(std::span<const int32_t> values) const;
  /// Waits for the device and reads the elements in row-major order. An error inside a recording.
  std::vector<float> values() const;
  /// The same for an i32 tensor, exactly.
  std::vector<int32_t> integers() const;

  /// The first element in device memory. An error for a tensor in an arena, which has no address of its own.
  std::byte* data() const;
  View view() const { return {data(), rows(), cols(), stride_, dtype_}; }

  const std::shared_ptr<detail::Buffer>& buffer() const { return buffer_; }
  size_t byte_offset() const { return static_cast<size_t>(offset_ * size_of(dtype_)); }

 private:
  Tensor(Device& device, Shape shape, DType dtype);
  void upload(const void* elements, size_t count) const;

  std::shared_ptr<detail::Buffer> buffer_;
  Shape shape_;
  int64_t offset_ = 0;
  int64_t stride_ = 0;
  DType dtype_ = DType::f32;
  bool contiguous_ = true;
};

}  // namespace weft
