#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "weft/kernels/cuda/queue.h"
#include "weft/kernels/kernels.h"

namespace weft::detail::cuda {

/// The memory in which one call is checked and timed, and the results that the call should give there.
class Trial {
 public:
  /// Thrown where the device has too little memory for the trial.
  struct OutOfMemory : std::exception {};

  /// An element may be off by `share` of the largest expected magnitude in the rows near it, or of `typical` if that is
  /// larger.
  struct Tolerance {
    float share;
    float typical;
  };
  /// Several times what a few roundings to bf16 come to.
  static constexpr float kBf16Share = 0x1p-5F;
  /// For a matrix product whose elements have a deviation of 1. Tensor cores round their sums toward zero, so in f32
  /// the error grows with the depth.
  static Tolerance for_product(DType dtype, int64_t depth) {
    return {dtype == DType::bf16 ? kBf16Share : 0x1p-12F + static_cast<float>(depth) * 0x1p-25F, 1};
  }

  Trial(Device& device, Queue queue);

  /// Points `views` at uninitialised memory of the trial's, without reading their own. They keep their strides and
  /// alignments, and those that overlap still do so in the same way.
  void relocate(std::vector<View*> views);
  /// An uninitialised, contiguous matrix.
  View allocate(int64_t rows, int64_t cols, DType dtype = DType::f32);
  /// The same in f32, holding the values of `view`.
  View copy_as_f32(const View& view);
  /// A contiguous i32 matrix that holds `values`.
  View upload(int64_t rows, int64_t cols, std::span<const int32_t> values);
  void copy(const View& from, View to);

  /// Fills an input with new random values, whose mean is 0. The view may be absent.
  void randomize(const View& view, float deviation = 1);
  /// The same with values that FP8 can hold, and with rows and columns that need different scales.
  void randomize_for_fp8(const View& view, float deviation);
  /// Fills an output with NaN or, if it accumulates, with the same random values each time.
  void reset(const View& output);

  /// All of `output` should come out finite, and its part `sample` close to `expected`, a contiguous f32 matrix.
  void expect(std::string name, const View& output, const View& sample, const View& expected, Tolerance tolerance);
  void reset_outputs();
  /// Waits for the device, and says how the outputs differ from what was expected. Empty if they don't.
  std::string mismatch();

  /// A flag in device memory. A kernel that is given it limits its waits, and sets it if it gives one up.
  int* stalled() const { return stalled_.row<int>(0); }

  /// How long the device takes over what `work` queues.
  float milliseconds(const std::function<void()>& work);

 private:
  struct Expectation {
    std::string name;
    View output, sample;
    View staging;  ///< For a sample on its way to the host.
    std::vector<float> values;
    Tolerance tolerance;
  };

  std::byte* allocate_bytes(size_t bytes);
  std::vector<float> download(const View& contiguous);
  std::string mismatch_of(const Expectation& expectation);

  Device& device_;
  Queue queue_;
  std::vector<std::shared_ptr<std::byte>> memory_;
  std::vector<Expectation> expectations_;
  View stalled_, total_;
  uint64_t seed_ = 0;
};

// A trial's own kernels are as plain as can be, and share no code with those that they check.

/// Uniform values with mean 0.
void fill_uniform(Queue queue, const View& out, uint64_t seed, float deviation, bool for_fp8 = false);

/// Every `step`-th row of a matrix, from `first` on.
struct RowSample {
  int64_t first, step, count;

  /// A few of so many `rows`. The last is among them, as edges are where kernels go wrong.
  static RowSample spread_over(int64_t rows) {
    constexpr int64_t kSampledRows = 32;
    const int64_t count = std::min(rows, kSampledRows), step = (rows - 1) / std::max<int64_t>(count - 1, 1);
    return {rows - 1 - (count - 1) * step, std::max<int64_t>(step, 1), count};
  }

  View of(const View& view) const {
    std::byte* const data = view.row<std::byte>(first * size_of(view.dtype));
    return {data, count, view.cols, step * view.stride, view.dtype, view.accumulate};
  }
};

/// Kernels::gemm for those rows of its result alone, without the tensor cores.
void gemm_on_rows(Queue queue, const GemmOperands<>& args, GemmOptions options, RowSample rows);

}  // namespace weft::detail::cuda
