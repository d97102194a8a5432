#pragma once

#include "tests/support/devices.h"
#include "weft/kernels/cpu/simd.h"

namespace weft::testing {

/// A test of products in 8 bits, which is skipped on a CPU that has no instructions for them.
class EightBitTest : public DeviceTest {
 protected:
  void SetUp() override {
    DeviceTest::SetUp();
    if (on_cpu() && !detail::cpu::has_vnni()) GTEST_SKIP() << "this CPU has neither AVX-512 VNNI nor AVX-VNNI";
  }

  static bool on_cpu() { return GetParam().device == DeviceKind::cpu; }
  static GemmDType format() { return on_cpu() ? GemmDType::int8 : GemmDType::fp8; }
};

}  // namespace weft::testing
