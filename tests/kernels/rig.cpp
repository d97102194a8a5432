#include "tests/kernels/rig.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>

namespace weft::testing {
namespace {

constexpr int64_t kGuardBytes = Device::kAlignment;
constexpr std::byte kGuard{0xff};  // NaN in both float types.

void encode(double value, DType dtype, std::byte* to) {
  const auto single = static_cast<float>(value);
  const uint32_t bits = dtype == DType::f32    ? std::bit_cast<uint32_t>(single)
                        : dtype == DType::bf16 ? to_bfloat16(single).bits
                        : std::isnan(value)    ? UINT32_MAX
                                               : static_cast<uint32_t>(static_cast<int32_t>(value));
  std::memcpy(to, &bits, size_of(dtype));
}

double decode(const std::byte* from, DType dtype) {
  uint32_t bits = 0;
  std::memcpy(&bits, from, size_of(dtype));
  if (dtype == DType::i32) return static_cast<int32_t>(bits);
  return std::bit_cast<float>(dtype == DType::bf16 ? bits << 16 : bits);
}

/// Calls body(index, element) for the elements of a copy of `view` that starts at `first`.
template <class Body>
void for_elements(const View& view, std::byte* first, const Body& body) {
  const int64_t size = size_of(view.dtype);
  for (int64_t row = 0; row < view.rows; ++row) {
    for (int64_t col = 0; col < view.cols; ++col) body(row * view.cols + col, first + (row * view.stride + col) * size);
  }
}

}  // namespace

Array::Array(Device& device, const Matrix& values, DType dtype, bool ragged) : device_(&device), initial_(values) {
  const int64_t stride = values.cols + (ragged ? 3 : 0);
  const int64_t offset = kGuardBytes + (ragged ? size_of(dtype) : 0);
  bytes_ = offset + values.rows * stride * size_of(dtype) + kGuardBytes;
  memory_ = device.allocate(bytes_);
  view_ = {memory_.get() + offset, values.rows, values.cols, stride, dtype};

  std::vector<std::byte> host(bytes_, kGuard);
  for_elements(view_, host.data() + offset, [&](int64_t index, std::byte* element) {
    encode(values.values[index], dtype, element);
    initial_.values[index] = decode(element, dtype);
  });
  device.upload(memory_.get(), host.data(), bytes_);
}

View Array::accumulating(bool accumulate) const {
  View view = view_;
  view.accumulate = accumulate;
  return view;
}

Matrix Array::read() const {
  std::vector<std::byte> host(bytes_);
  device_->download(host.data(), memory_.get(), bytes_);
  Matrix result(view_.rows, view_.cols);
  for_elements(view_, host.data() + (static_cast<std::byte*>(view_.data) - memory_.get()),
               [&](int64_t index, std::byte* element) {
                 result.values[index] = decode(element, view_.dtype);
                 std::memset(element, static_cast<int>(kGuard), size_of(view_.dtype));
               });
  EXPECT_TRUE(host == std::vector(bytes_, kGuard)) << "a kernel wrote outside its output";
  return result;
}

::testing::AssertionResult is_near(const Array& actual, const Matrix& expected, double tolerance) {
  const Matrix values = actual.read();
  if (values.rows != expected.rows || values.cols != expected.cols) return ::testing::AssertionFailure() << "shape";
  const DType dtype = actual.view().dtype;
  const double rounding = dtype == DType::bf16 ? 0x1p-8 : dtype == DType::f32 ? 0x1p-24 : 0;
  double largest = 0;
  for (const double value : expected.values)
    largest = std::isfinite(value) ? std::max(largest, std::abs(value)) : largest;
  for (int64_t i = 0; i < values.rows * values.cols; ++i) {
    const double got = values.values[i];
    const double want = expected.values[i];
    const bool near = std::isfinite(want) ? std::abs(got - want) <= rounding * std::abs(want) + tolerance * largest
                                          : got == want || (std::isnan(got) && std::isnan(want));
    if (near) continue;
    return ::testing::AssertionFailure() << fmt::format("({}, {}) of {} [{}, {}] is {}, not {}; the largest is {}",
                                                        i / values.cols, i % values.cols, name_of(dtype), values.rows,
                                                        values.cols, got, want, largest);
  }
  return ::testing::AssertionSuccess();
}

Matrix Rig::random(int64_t rows, int64_t cols, double scale) {
  Matrix result(rows, cols);
  for (double& value : result.values) {
    state_ = state_ * 6364136223846793005U + 1442695040888963407U;
    value = scale * (static_cast<double>(state_ >> 11) * 0x1p-52 - 1);
  }
  return result;
}

void Rig::expect_writes_and_adds(const Matrix& expected, DType type, const std::function<void(View)>& kernel,
                                 double tolerance) {
  const Array written = output(expected.rows, expected.cols, type);
  kernel(written);
  EXPECT_TRUE(is_near(written, expected, tolerance)) << "when writing";
  const Array added = array(random(expected.rows, expected.cols), type);
  kernel(added.accumulating());
  EXPECT_TRUE(is_near(added, expected + added.initial(), tolerance)) << "when adding";
}

void for_each_rig(const LaunchOptions& options, const std::function<void(Rig&)>& body) {
  launch({{"x", 1}}, options, [&](const DeviceMesh& mesh) {
    for (const DType dtype : {DType::f32, DType::bf16}) {
      for (const bool ragged : {false, true}) {
        KernelOptions kernels = options.kernels;
        kernels.threads = !ragged ? 1 : dtype == DType::f32 ? 2 : 3;
        kernels.cudnn &= !ragged;
        SCOPED_TRACE(fmt::format("{}, {}, {} threads", name_of(dtype), ragged ? "ragged" : "aligned", kernels.threads));
        Rig rig(mesh.device(), kernels, dtype, ragged);
        body(rig);
      }
    }
  });
}

}  // namespace weft::testing
