#include "weft/runtime/tensor.h"

#include <algorithm>

#include "weft/runtime/error.h"
#include "weft/runtime/recorder.h"

namespace weft {

using namespace detail;

namespace {

size_t checked_bytes(const Shape& shape, DType dtype) {
  int64_t bytes = size_of(dtype);
  for (const int64_t extent : shape) {
    if (extent < 0 || __builtin_mul_overflow(bytes, extent, &bytes)) {
      fail("no tensor can have the shape {}.", to_string(shape));
    }
  }
  return static_cast<size_t>(bytes);
}

template <class Element, class Convert>
auto download(const Tensor& tensor, Convert convert) {
  check(!tensor.device().recorder().recording(),
        "a tensor has no values while a step is being recorded; read it outside the step, or call the model directly.");
  const int64_t rows = tensor.rows(), cols = tensor.cols();
  std::vector<std::invoke_result_t<Convert, Element>> values(tensor.size());
  if (values.empty()) return values;
  std::vector<Element> stored((rows - 1) * tensor.stride() + cols);
  tensor.device().download(stored.data(), tensor.data(), stored.size() * sizeof(Element));
  for (int64_t row = 0; row < rows; ++row) {
    const Element* first = stored.data() + row * tensor.stride();
    std::transform(first, first + cols, values.data() + row * cols, convert);
  }
  return values;
}

}  // namespace

Tensor::Tensor(Device& device, Shape shape, DType dtype)
    : buffer_(std::make_shared<Buffer>()), shape_(std::move(shape)), stride_(cols()), dtype_(dtype) {
  buffer_->device = device.shared_from_this();
  buffer_->bytes = checked_bytes(shape_, dtype);
}

Tensor Tensor::empty(Device& device, Shape shape, DType dtype) {
  Tensor tensor(device, std::move(shape), dtype);
  device.recorder().allocate(tensor.buffer_);
  return tensor;
}

Tensor Tensor::zeros(Device& device, Shape shape, DType dtype) {
  Tensor tensor(device, std::move(shape), dtype);
  const size_t bytes = tensor.buffer_->bytes;
  tensor.buffer_->allocation = std::make_shared<Allocation>(Allocation{bytes, device.allocate(bytes)});
  device.fill(tensor.data(), std::byte{0}, bytes);
  return tensor;
}

Tensor Tensor::from_values(Device& device, Shape shape, std::span<const float> values, DType dtype) {
  Tensor tensor = zeros(device, std::move(shape), dtype);
  tensor.set_values(values);
  return tensor;
}

Tensor Tensor::from_values(Device& device, Shape shape, std::span<const int32_t> values) {
  Tensor tensor = zeros(device, std::move(shape), DType::i32);
  tensor.set_values(values);
  return tensor;
}

Tensor Tensor::reshape(Shape shape) const {
  Tensor result = *this;
  result.shape_ = std::move(shape);
  if (result.size() != size() || (result.cols() != cols() && !contiguous())) {
    fail("reshape: a {} tensor {} has no view of shape {}.", contiguous() ? "contiguous" : "strided", to_string(shape_),
         to_string(result.shape_));
  }
  if (contiguous()) result.stride_ = result.cols();
  return result;
}

Tensor Tensor::slice(Range first_dimension) const {
  if (shape_.size() < 2) return columns(first_dimension);
  const auto [begin, end] = first_dimension;
  if (begin < 0 || begin > end || end > shape_[0]) {
    fail("slice: {} to {} lies outside the first dimension of {}.", begin, end, to_string(shape_));
  }
  Tensor result = *this;
  result.shape_[0] = end - begin;
  result.offset_ += begin * product(std::span(shape_).subspan(1, shape_.size() - 2)) * stride_;
  return result;
}

Tensor Tensor::columns(Range last_dimension) const {
  const auto [begin, end] = last_dimension;
  if (shape_.empty() || begin < 0 || begin > end || end > cols()) {
    fail("slice: {} to {} lies outside the last dimension of {}.", begin, end, to_string(shape_));
  }
  Tensor result = *this;
  result.shape_.back() = end - begin;
  if (rows() > 0) result.offset_ += begin;
  result.contiguous_ = shape_.size() == 1;
  if (result.contiguous_) result.stride_ = end - begin;
  return result;
}

Tensor Tensor::section(size_t dim, Range range) const {
  const int64_t inner = product(std::span(shape_).subspan(dim + 1));
  return reshape({product(std::span(shape_).first(dim)), shape_[dim] * inner})
      .columns({range.begin * inner, range.end * inner});
}

Tensor Tensor::extended(int64_t elements) const {
  if (!contiguous() || byte_offset() + elements * size_of(dtype_) > buffer_->bytes) return {};
  Tensor result = *this;
  result.shape_ = {elements};
  result.stride_ = elements;
  return result;
}

Tensor Tensor::join_rows(std::span<const Tensor> parts) {
  Tensor whole = parts.front();
  whole.shape_ = {0, whole.cols()};
  for (const Tensor& part : parts) {
    if (part.buffer_ != whole.buffer_ || part.cols() != whole.cols() || part.stride_ != whole.stride_ ||
        part.offset_ != whole.offset_ + whole.rows() * whole.stride_) {
      return {};
    }
    whole.shape_[0] += part.rows();
  }
  return whole;
}

Tensor Tensor::join_columns(std::span<const Tensor> parts) {
  Tensor whole = parts.front();
  whole.shape_ = {whole.rows(), 0};
  for (const Tensor& part : parts) {
    if (part.buffer_ != whole.buffer_ || part.rows() != whole.rows() || part.stride_ != whole.stride_ ||
        part.offset_ != whole.offset_ + whole.cols()) {
      return {};
    }
    whole.shape_[1] += part.cols();
  }
  return whole;
}

void Tensor::upload(const void* elements, size_t count) const {
  if (static_cast<int64_t>(count) != size() || !contiguous()) {
    fail("{} values don't fill a {}tensor of shape {}.", count, contiguous() ? "" : "strided ", to_string(shape_));
  }
  device().upload(data(), elements, count * size_of(dtype_));
  ++buffer_->writes;
}

void Tensor::set_values(std::span<const float> values) const {
  switch (dtype_) {
    case DType::f32: return upload(values.data(), values.size());
    case DType::bf16: {
      std::vector<BFloat16> rounded(values.size());
      std::ranges::transform(values, rounded.begin(), to_bfloat16);
      return upload(rounded.data(), rounded.size());
    }
    case DType::i32: fail("an i32 tensor takes integers, not floats.");
  }
}

void Tensor::set_values(std::span<const int32_t> values) const {
  check(dtype_ == DType::i32, "a tensor of type {} takes floats, not integers.", name_of(dtype_));
  upload(values.data(), values.size());
}

std::vector<float> Tensor::values() const {
  const auto convert = [](auto value) { return static_cast<float>(value); };
  switch (dtype_) {
    case DType::f32: return download<float>(*this, convert);
    case DType::bf16: return download<BFloat16>(*this, to_float);
    case DType::i32: return download<int32_t>(*this, convert);
  }
  __builtin_unreachable();
}

std::vector<int32_t> Tensor::integers() const {
  check(dtype_ == DType::i32, "a tensor of type {} holds floats, not integers; call values().", name_of(dtype_));
  return download<int32_t>(*this, [](int32_t value) { return value; });
}

std::byte* Tensor::data() const {
  check(!buffer_->quantized,
        "this weight is held in 8 bits alone, so its first values are gone. Leave it out of what is saved, with "
        "without_frozen, or read its rounded values with Parameter::value.");
  check(
      !buffer_->refill,
      "this tensor was resharded or left for recompute, so one rank can't read it; call full_tensor() on every rank.");
  check(buffer_->allocation && !buffer_->allocation->in_arena(),
        "a tensor made inside a recording exists only while its program runs; copy it into one made outside.");
  return buffer_->allocation->memory.get() + byte_offset();
}

}  // namespace weft
