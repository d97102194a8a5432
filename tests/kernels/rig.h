#pragma once

#include <functional>
#include <memory>

#include "tests/kernels/reference.h"
#include "tests/support/devices.h"

namespace weft::testing {

using reference::Matrix;

/// A matrix in device memory, surrounded by NaN that no kernel may read or write.
class Array {
 public:
  Array() = default;
  /// A `ragged` array starts at an odd element and has a gap after each row.
  Array(Device& device, const Matrix& values, DType dtype, bool ragged);

  operator View() const { return view_; }
  View view() const { return view_; }
  View accumulating(bool accumulate = true) const;

  /// What it was made with, as rounded to its type.
  const Matrix& initial() const { return initial_; }
  /// What it holds now. Fails the test if the memory around it has changed.
  Matrix read() const;

 private:
  Device* device_ = nullptr;
  std::shared_ptr<std::byte> memory_;
  size_t bytes_ = 0;
  View view_;
  Matrix initial_;
};

/// Each element is within one rounding to the array's type, plus `tolerance` times the largest expected magnitude.
::testing::AssertionResult is_near(const Array& actual, const Matrix& expected, double tolerance = 2e-6);

/// Kernels to test, with a compute type and a way to lay out operands.
class Rig {
 public:
  Rig(Device& device, const KernelOptions& options, DType dtype, bool ragged)
      : dtype(dtype), device_(device), kernels_(make_kernels(device, options)), ragged_(ragged) {}

  Kernels* operator->() const { return kernels_.get(); }
  Device& device() const { return device_; }

  /// Seeded, and uniform on (-scale, scale).
  Matrix random(int64_t rows, int64_t cols, double scale = 1);

  Array array(const Matrix& values, DType type) const { return {device_, values, type, ragged_}; }
  Array contiguous(const Matrix& values, DType type) const { return {device_, values, type, false}; }
  Array scalar(double value) const { return array(Matrix(1, 1, value), DType::f32); }
  Array input(int64_t rows, int64_t cols, double scale = 1) { return array(random(rows, cols, scale), dtype); }
  /// Full of NaN.
  Array output(int64_t rows, int64_t cols, DType type) const { return array(Matrix(rows, cols, NAN), type); }
  Array output(int64_t rows, int64_t cols) const { return output(rows, cols, dtype); }

  /// Calls `kernel` with an output to overwrite, then with one to add to, and checks both.
  void expect_writes_and_adds(const Matrix& expected, DType type, const std::function<void(View)>& kernel,
                              double tolerance = 2e-6);

  const DType dtype;

 private:
  Device& device_;
  std::unique_ptr<Kernels> kernels_;
  bool ragged_;
  uint64_t state_ = 1;
};

/// Calls `body` in both types: with aligned, contiguous operands on one thread, and with ragged ones on several.
void for_each_rig(const LaunchOptions& options, const std::function<void(Rig&)>& body);

}  // namespace weft::testing
