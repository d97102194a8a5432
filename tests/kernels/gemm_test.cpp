#include <fmt/format.h>

#if __has_include(<cuda_runtime_api.h>)
#include <cuda_runtime_api.h>
#endif

#include "tests/kernels/rig.h"

namespace weft::testing {
namespace {

WEFT_DEVICE_SUITE(GemmKernel);

struct GemmShape {
  int64_t rows, cols, depth;
};

constexpr GemmOptions kForward{.transpose_b = true};
constexpr GemmOptions kInputGradient{};
constexpr GemmOptions kWeightGradient{.transpose_a = true};

struct GemmInputs {
  GemmInputs(Rig& rig, GemmShape shape, GemmOptions options)
      : a(options.transpose_a ? rig.input(shape.depth, shape.rows) : rig.input(shape.rows, shape.depth)),
        b(options.transpose_b ? rig.input(shape.cols, shape.depth) : rig.input(shape.depth, shape.cols)) {}

  Array a, b;
};

void expect_gemm(Rig& rig, GemmShape shape, GemmOptions options, DType out_type, bool with_bias = false) {
  SCOPED_TRACE(fmt::format("{} x {} x {}", shape.rows, shape.cols, shape.depth));
  const GemmInputs in(rig, shape, options);
  const Array bias = with_bias ? rig.input(1, shape.cols) : Array();
  const Matrix product = reference::product(in.a.initial(), in.b.initial(), options);
  rig.expect_writes_and_adds(
      with_bias ? product + bias.initial() : product, out_type,
      [&](View out) { rig->gemm({.a = in.a, .b = in.b, .bias = bias, .out = out}, options); }, 4e-6);
}

constexpr GemmShape kGemmShapes[] = {{0, 5, 3},   {4, 0, 3},    {4, 5, 0},    {1, 1, 1},
                                     {7, 19, 33}, {16, 64, 32}, {72, 48, 40}, {131, 137, 70}};

TEST_P(GemmKernel, RunsALinearLayerWithItsBias) {
  for_each_rig(launch_options(), [](Rig& rig) {
    for (const GemmShape shape : kGemmShapes) expect_gemm(rig, shape, kForward, rig.dtype, true);
  });
}

TEST_P(GemmKernel, GivesTheInputGradient) {
  for_each_rig(launch_options(), [](Rig& rig) {
    for (const GemmShape shape : kGemmShapes) expect_gemm(rig, shape, kInputGradient, rig.dtype);
  });
}

TEST_P(GemmKernel, GivesTheWeightGradientInF32) {
  for_each_rig(launch_options(), [](Rig& rig) {
    for (const GemmShape shape : kGemmShapes) expect_gemm(rig, shape, kWeightGradient, DType::f32);
  });
}

TEST_P(GemmKernel, TakesEveryTranspositionWithEitherOutputType) {
  for_each_rig(launch_options(), [](Rig& rig) {
    for (const GemmOptions options : {kForward, kInputGradient, kWeightGradient, {true, true}}) {
      expect_gemm(rig, {24, 40, 56}, options, rig.dtype);
      expect_gemm(rig, {17, 35, 9}, options, DType::f32, true);
    }
  });
}

TEST_P(GemmKernel, RunsTheThinProductsOfAnAdapter) {
  for_each_rig(launch_options(), [](Rig& rig) {
    for (const GemmShape shape : {GemmShape{24, 16, 38}, {24, 16, 64}, {24, 112, 16}}) {
      expect_gemm(rig, shape, kForward, rig.dtype);
    }
  });
}

TEST_P(GemmKernel, RoundsADeepSumOnlyOnce) {
  for_each_rig(launch_options(), [](Rig& rig) {
    expect_gemm(rig, {11, 18, 3301}, kForward, rig.dtype, true);
    expect_gemm(rig, {16, 9, 3300}, kInputGradient, rig.dtype);
    expect_gemm(rig, {18, 11, 2201}, kWeightGradient, DType::f32, true);
  });
}

TEST_P(GemmKernel, CoversTallAndWideOutputs) {
  for_each_rig(launch_options(), [](Rig& rig) {
    expect_gemm(rig, {4200, 3, 6}, kForward, rig.dtype);
    expect_gemm(rig, {3, 2100, 6}, kForward, rig.dtype, true);
    expect_gemm(rig, {2100, 5, 7}, kWeightGradient, DType::f32);
  });
}

TEST_P(GemmKernel, CoversTheThinProductsOfAdapters) {
  for_each_rig(launch_options(), [](Rig& rig) {
    expect_gemm(rig, {40, 16, 77}, kForward, rig.dtype);
    expect_gemm(rig, {44, 90, 16}, kInputGradient, rig.dtype);
    expect_gemm(rig, {8, 400, 70}, kWeightGradient, DType::f32, true);
  });
}

// Hopper's kernel takes these. The first goes round its ring of stages, and in the last a block takes several tiles.
TEST_P(GemmKernel, CoversAlignedProductsOfManyTiles) {
  launch({{"x", 1}}, launch_options(), [](const DeviceMesh& mesh) {
    Rig rig(mesh.device(), {.threads = 1, .linear = GetParam().linear, .self_check = false}, DType::bf16, false);
    expect_gemm(rig, {131, 264, 584}, kForward, DType::bf16, true);
    expect_gemm(rig, {131, 264, 72}, kInputGradient, DType::bf16);
    expect_gemm(rig, {136, 264, 133}, kWeightGradient, DType::f32);
    expect_gemm(rig, {1160, 264, 64}, kForward, DType::f32, true);
  });
}

/// Replays one product, on CUDA as a graph, with several counts. Rows well past the count are NaN, as a kernel must
/// neither read nor write them.
void expect_live_rows(Rig& rig, GemmOptions options, bool accumulate) {
  constexpr int64_t kRows = 330, kWidth = 64, kLargestStep = 128;
  const DType out_type = options.transpose_a ? DType::f32 : rig.dtype;
  const int64_t other_rows = options.transpose_a ? kRows : kWidth, out_rows = options.transpose_a ? kWidth : kRows;
  const Array a = rig.input(kRows, kWidth), b = rig.input(other_rows, kWidth);
  const Array out = rig.output(out_rows, kWidth, out_type), count = rig.array(Matrix(1, 1), DType::i32);
  const auto set = [&](const Array& array, const Matrix& values) {
    rig->map(formulas::Identity{}, std::array{rig.array(values, array.view().dtype).view(), array.view()});
  };
  options.first_row = 1000;
  const auto replay = rig.device().make_replay(
      [&] { rig->gemm({.a = a, .b = b, .out = out.accumulating(accumulate), .live_rows = count}, options); });
  replay();
  rig.device().synchronize();

  for (const int64_t asked : {-5, 1, 129, 400}) {
    SCOPED_TRACE(asked);
    const int64_t live = std::clamp<int64_t>(asked, 0, kRows);
    const int64_t skipped = std::min(round_up(std::max<int64_t>(live, 1), kLargestStep), kRows);
    Matrix zeroed = a.initial();
    std::fill(zeroed.values.begin() + live * kWidth, zeroed.values.end(), 0);
    Matrix poisoned = zeroed;
    std::fill(poisoned.values.begin() + skipped * kWidth, poisoned.values.end(), NAN);
    set(a, poisoned);
    set(out, Matrix(out_rows, kWidth, 1));
    set(count, Matrix(1, 1, static_cast<double>(options.first_row + asked)));
    replay();

    Matrix expected = reference::product(zeroed, b.initial(), options) + Matrix(1, 1, accumulate ? 1 : 0);
    if (!options.transpose_a) {
      std::copy_n(out.read().values.begin() + live * kWidth, (skipped - live) * kWidth,
                  expected.values.begin() + live * kWidth);
      std::fill(expected.values.begin() + skipped * kWidth, expected.values.end(), 1);
    }
    EXPECT_TRUE(is_near(out, expected, 4e-6));
  }
}

TEST_P(GemmKernel, SkipsTheRowsPastACountOnTheDevice) {
#if defined(CUDART_VERSION) && CUDART_VERSION < 13000
  if (GetParam().linear == LinearKernels::cublas) GTEST_SKIP() << "no switch nodes";
#endif
  launch({{"x", 1}}, launch_options(), [](const DeviceMesh& mesh) {
    for (const DType dtype : {DType::f32, DType::bf16}) {
      Rig rig(mesh.device(), {.threads = 1, .linear = GetParam().linear, .self_check = false}, dtype, false);
      expect_live_rows(rig, dtype == DType::f32 ? kForward : kInputGradient, false);
      for (const bool accumulate : {false, true}) expect_live_rows(rig, kWeightGradient, accumulate);
    }
  });
}

TEST_P(GemmKernel, AllocatesNothingWhenTheCountGrows) {
  for_each_rig(launch_options(), [](Rig& rig) {
    const Array a = rig.input(200, 16), out = rig.output(16, 16, DType::f32);
    const Array none = rig.array(Matrix(1, 1, 0), DType::i32), all = rig.array(Matrix(1, 1, 200), DType::i32);
    rig->gemm({.a = a, .b = a, .out = out, .live_rows = none}, kWeightGradient);
    const size_t bytes = rig.device().allocated_bytes();
    rig->gemm({.a = a, .b = a, .out = out, .live_rows = all}, kWeightGradient);
    EXPECT_EQ(rig.device().allocated_bytes(), bytes);
    EXPECT_TRUE(is_near(out, reference::product(a.initial(), a.initial(), kWeightGradient), 4e-6));
  });
}

TEST_P(GemmKernel, SharesAProductAmongAnyNumberOfThreads) {
  if (GetParam().device != DeviceKind::cpu) GTEST_SKIP() << "the CPU's threads";
  const auto device = make_cpu_device();
  for (const int threads : {2, 7, 40}) {
    Rig rig(*device, {.threads = threads}, DType::bf16, threads == 7);
    expect_gemm(rig, {150, 170, 200}, kWeightGradient, DType::f32);
    expect_gemm(rig, {72, 50, 3000}, kForward, DType::bf16, true);
  }
}

TEST_P(GemmKernel, RepeatsItsBitsWithoutAllocating) {
  for_each_rig(launch_options(), [](Rig& rig) {
    const GemmInputs in(rig, {130, 140, 150}, kForward);
    const Array first = rig.output(130, 140), second = rig.output(130, 140);
    rig->gemm({.a = in.a, .b = in.b, .out = first}, kForward);
    const size_t bytes = rig.device().allocated_bytes();
    rig->gemm({.a = in.a, .b = in.b, .out = second}, kForward);
    EXPECT_EQ(rig.device().allocated_bytes(), bytes);
    EXPECT_EQ(first.read().values, second.read().values);
  });
}

}  // namespace
}  // namespace weft::testing
