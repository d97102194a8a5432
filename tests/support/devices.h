#pragma once

#include <gtest/gtest.h>

#include <functional>

#include "tests/support/emulated_gpus.h"
#include "weft/launch/launch.h"

namespace weft::testing {

/// A back end that the suite runs on.
struct Backend {
  const char* name;
  DeviceKind device;
  LinearKernels linear;
  int emulated_gpus = 1;  ///< With one, ranks are fake devices; with many, they use NCCL and graphs.

  friend void PrintTo(const Backend& backend, std::ostream* out) { *out << backend.name; }
};

inline constexpr Backend kBackends[] = {{"cpu", DeviceKind::cpu, LinearKernels::automatic},
                                        {"cuda_cublas", DeviceKind::cuda, LinearKernels::cublas, kMaxThreadRanks},
                                        {"cuda_custom", DeviceKind::cuda, LinearKernels::custom}};

/// A test that runs once on each back end, and is skipped on CUDA where there is no GPU.
class DeviceTest : public ::testing::TestWithParam<Backend> {
 protected:
  void SetUp() override {
    if (GetParam().device == DeviceKind::cuda && gpu_count() == 0) GTEST_SKIP() << "no GPU";
  }

  static LaunchOptions launch_options() {
    // cuda_custom runs no library's kernels, so that ours are tested on the shapes that cuDNN would take. The
    // self-check has tests of its own, and would only slow the others down.
    const KernelOptions kernels{
        .linear = GetParam().linear, .cudnn = GetParam().linear != LinearKernels::custom, .self_check = false};
    return {.device = GetParam().device, .kernels = kernels, .timeout = std::chrono::minutes(2)};
  }

  static void on_mesh(const MeshShape& shape, const std::function<void(DeviceMesh)>& body) {
    launch(shape, launch_options(), body);
  }

 private:
  EmulatedGpus gpus_{GetParam().emulated_gpus};
};

}  // namespace weft::testing

/// Declares `Suite`, for use with TEST_P, and instantiates it on every back end.
// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name to declare.
#define WEFT_DEVICE_SUITE(Suite)                                                     \
  using Suite = ::weft::testing::DeviceTest;                                         \
  INSTANTIATE_TEST_SUITE_P(, Suite, ::testing::ValuesIn(::weft::testing::kBackends), \
                           ::testing::PrintToStringParamName())
// NOLINTEND(bugprone-macro-parentheses)
