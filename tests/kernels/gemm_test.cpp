#include <fmt/format.h>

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
