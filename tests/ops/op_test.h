#pragma once

#include <gmock/gmock.h>

#include <numeric>

#include "tests/support/devices.h"
#include "tests/support/errors.h"
#include "weft/dtensor/check_op.h"
#include "weft/dtensor/ops.h"

namespace weft::testing {

using In = const std::vector<DTensor>&;
using Floats = std::vector<float>;

class OpTest : public DeviceTest {
 protected:
  static bool on_cpu() { return GetParam().device == DeviceKind::cpu; }

  /// The rules are the same on every back end, so CUDA takes a small sample.
  static CheckOptions sweep() {
    if (on_cpu()) return {.most_cases = WEFT_OP_CASES, .launch = launch_options()};
    return {.meshes = {{{"x", 3}}}, .most_cases = 2, .probes = 1, .launch = launch_options()};
  }

  static void expect_op(const OpFunction& function, const std::vector<OpInput>& inputs,
                        const CheckOptions& options = sweep()) {
    EXPECT_NO_THROW(check_op(function, inputs, options));
  }
  static void expect_op(const std::function<DTensor(In)>& function, const std::vector<OpInput>& inputs,
                        const CheckOptions& options = sweep()) {
    EXPECT_NO_THROW(check_op(function, inputs, options));
  }

  static void on_one_device(const std::function<void(DeviceMesh)>& body) { on_mesh({{"x", 1}}, body); }
};

inline OpInput bf16(Shape shape) { return {std::move(shape), DType::bf16}; }
inline OpInput ids(Shape shape, int32_t limit) {
  return {.shape = std::move(shape), .dtype = DType::i32, .limit = limit};
}

/// Values that are 1/32 or more apart, in no order, within 1 of `centre`. The shape has fewer than 61 elements.
inline OpInput distinct(const Shape& shape, float centre = 0) {
  OpInput input{shape};
  for (int64_t i = 0; i < product(shape); ++i) {
    input.values.push_back(centre + static_cast<float>(i * 37 % 61 - 30) / 32);
  }
  return input;
}

/// On a 1-D mesh.
inline DTensor tensor(const DeviceMesh& mesh, const Shape& shape, const Floats& values,
                      Placement placement = Replicate{}, DType dtype = DType::f32) {
  return distribute_tensor(Tensor::from_values(mesh.device(), shape, values, dtype), mesh, {placement});
}

inline DTensor id_tensor(const DeviceMesh& mesh, const Shape& shape, const std::vector<int32_t>& values) {
  return distribute_tensor(Tensor::from_values(mesh.device(), shape, values), mesh, {Replicate{}});
}

/// 0, 1, 2 and so on.
inline DTensor counting(const DeviceMesh& mesh, const Shape& shape, Placement placement = Replicate{}) {
  Floats values(product(shape));
  std::iota(values.begin(), values.end(), 0);
  return tensor(mesh, shape, values, placement);
}

inline void expect_values(const DTensor& x, const Shape& shape, const Floats& values) {
  EXPECT_EQ(x.shape(), shape);
  EXPECT_THAT(x.full_tensor().values(), ::testing::Pointwise(::testing::NanSensitiveFloatNear(1e-5F), values));
}

inline void expect_integers(const DTensor& x, const std::vector<int32_t>& values) {
  EXPECT_EQ(x.full_tensor().integers(), values);
}

}  // namespace weft::testing

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name.
#define WEFT_OP_SUITE(Suite)                                                         \
  using Suite = ::weft::testing::OpTest;                                             \
  INSTANTIATE_TEST_SUITE_P(, Suite, ::testing::ValuesIn(::weft::testing::kBackends), \
                           ::testing::PrintToStringParamName())
// NOLINTEND(bugprone-macro-parentheses)
