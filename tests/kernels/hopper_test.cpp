#include "weft/kernels/cuda/hopper/hopper.h"

#include "tests/kernels/rig.h"

namespace weft::testing {

using namespace detail;

namespace {

using HopperKernel = DeviceTest;
INSTANTIATE_TEST_SUITE_P(, HopperKernel, ::testing::Values(kBackends[2]), ::testing::PrintToStringParamName());

// Other kernels take what these turn down, so no wrong result would show that they are never used.
TEST_P(HopperKernel, TakesAlignedBf16LayersOnHopperAndNothingElse) {
  for_each_rig(launch_options(), [](Rig& rig) {
    int gpu = 0, major = 0;
    ASSERT_EQ(cudaGetDevice(&gpu), cudaSuccess);
    ASSERT_EQ(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, gpu), cudaSuccess);
    const Array x = rig.input(64, 64), y = rig.output(64, 64), wide = rig.output(64, 128), low = rig.input(8, 64);
    const Array grad_weight = rig.output(64, 64, DType::f32), weights = rig.input(128, 64);
    const bool takes = major == 9 && rig.dtype == DType::bf16 && x.view().stride % 8 == 0;

    using cuda::hopper::suits;
    using enum FusedGemm::Epilogue;
    constexpr GemmOptions kForward{.transpose_b = true};
    EXPECT_EQ(suits({{.a = x, .b = x, .out = y}, kForward}), takes);
    EXPECT_EQ(suits({{.a = x, .b = x, .out = y}}), takes);
    EXPECT_EQ(suits({{.a = x, .b = x, .out = grad_weight}, {.transpose_a = true}}), takes);
    EXPECT_EQ(suits({{.a = x, .b = x, .out = y}, kForward, add, {y, x, y}}), takes);
    EXPECT_EQ(suits({{.a = x, .b = weights, .out = wide}, kForward, swiglu, {y, y, y}}), takes);
    EXPECT_EQ(suits({{.a = x, .b = x, .out = y}, {}, swiglu_backward, {y, x, x, y, y}}), takes);
    EXPECT_FALSE(suits({{.a = low, .b = x, .out = low}}));
  });
}

}  // namespace
}  // namespace weft::testing
