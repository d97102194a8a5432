#include "weft/kernels/cuda/hopper/hopper.h"

#include "tests/kernels/rig.h"

namespace weft::testing {
namespace {

using HopperKernel = DeviceTest;
INSTANTIATE_TEST_SUITE_P(, HopperKernel, ::testing::Values(kBackends[2]), ::testing::PrintToStringParamName());

// Other kernels take what these turn down, so no wrong result would show that they are never used.
TEST_P(HopperKernel, TakesAlignedBf16LayersOnHopperAndNothingElse) {
  for_each_rig(launch_options(), [](Rig& rig) {
    int gpu = 0, major = 0;
    ASSERT_EQ(cudaGetDevice(&gpu), cudaSuccess);
    ASSERT_EQ(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, gpu), cudaSuccess);
    const Array x = rig.input(64, 64), weight = rig.input(64, 64), weights = rig.input(128, 64);
    const Array y = rig.output(64, 64), z = rig.output(64, 64), gate_up = rig.output(64, 128);
    const Array grad_weight = rig.output(64, 64, DType::f32), short_x = rig.input(8, 64), short_y = rig.output(8, 64);
    const bool takes = major == 9 && rig.dtype == DType::bf16 && x.view().stride % 8 == 0;

    namespace hopper = cuda::hopper;
    cuda::Workspace workspace(rig.device());
    const cuda::Queue queue(workspace);
    EXPECT_EQ(hopper::gemm(queue, x, weight, {}, y, {.transpose_b = true}), takes);
    EXPECT_EQ(hopper::gemm(queue, x, weight, {}, y, {}), takes);
    EXPECT_EQ(hopper::gemm(queue, y, x, {}, grad_weight, {.transpose_a = true}), takes);
    EXPECT_EQ(hopper::linear_add(queue, x, weight, {}, x, y), takes);
    EXPECT_EQ(hopper::linear_swiglu(queue, x, weights, {}, gate_up, y), takes);
    EXPECT_EQ(hopper::linear_swiglu_backward(queue, x, weight, x, x, y, z), takes);
    EXPECT_FALSE(hopper::gemm(queue, short_x, weight, {}, short_y, {}));
    rig.device().synchronize();
  });
}

}  // namespace
}  // namespace weft::testing
