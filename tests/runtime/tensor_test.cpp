#include "weft/runtime/tensor.h"

#include <cmath>

#include "tests/support/errors.h"

namespace weft::testing {
namespace {

using Floats = std::vector<float>;

TEST(Tensor, SlicesAreViewsOfRowsAndColumns) {
  const auto device = make_cpu_device();
  const Tensor whole = Tensor::from_values(*device, {3, 3}, Floats{0, 1, 2, 3, 4, 5, 6, 7, 8});
  EXPECT_EQ(whole.slice({1, 3}).columns({1, 3}).values(), (Floats{4, 5, 7, 8}));
  whole.slice({0, 1}).set_values(Floats{9, 9, 9});
  EXPECT_EQ(whole.columns({0, 1}).values(), (Floats{9, 3, 6}));
  EXPECT_TRUE(fails_with({"2 to 4", "[3, 3]"}, [&] { whole.slice({2, 4}); }));
  EXPECT_TRUE(fails_with({"strided"}, [&] { whole.columns({0, 2}).reshape({6}); }));
}

TEST(Tensor, JoinsOnlyNeighbours) {
  const auto device = make_cpu_device();
  const Tensor whole = Tensor::zeros(*device, {4, 6}, DType::f32);
  EXPECT_EQ(Tensor::join_rows(std::vector{whole.slice({1, 2}), whole.slice({2, 4})}).shape(), (Shape{3, 6}));
  EXPECT_EQ(Tensor::join_columns(std::vector{whole.columns({0, 2}), whole.columns({2, 5})}).shape(), (Shape{4, 5}));
  EXPECT_FALSE(Tensor::join_rows(std::vector{whole.slice({0, 1}), whole.slice({2, 4})}));
  EXPECT_FALSE(Tensor::join_columns(std::vector{whole.columns({2, 5}), whole.columns({0, 2})}));
}

TEST(Tensor, Bf16RoundsToEvenAndKeepsNan) {
  const auto device = make_cpu_device();
  const Floats values = Tensor::from_values(*device, {3}, Floats{257, 259, NAN}, DType::bf16).values();
  EXPECT_EQ(values[0], 256);
  EXPECT_EQ(values[1], 260);
  EXPECT_TRUE(std::isnan(values[2]));
}

TEST(Tensor, GivesIntegersThatAFloatWouldRound) {
  const auto device = make_cpu_device();
  const Tensor whole = Tensor::from_values(*device, {2, 2}, std::vector<int32_t>{1, INT32_MAX, 2, -16'777'217});
  EXPECT_EQ(whole.columns({1, 2}).integers(), (std::vector<int32_t>{INT32_MAX, -16'777'217}));
  EXPECT_TRUE(fails_with({"f32", "values()"}, [&] { Tensor::zeros(*device, {1}, DType::f32).integers(); }));
}

TEST(Tensor, MemoryGoesBackWithTheLastHandle) {
  const auto device = make_cpu_device();
  Tensor row = Tensor::zeros(*device, {16, 64}, DType::f32).slice({0, 1});
  EXPECT_EQ(device->allocated_bytes(), 4096U);
  row = {};
  EXPECT_EQ(device->allocated_bytes(), 0U);
}

TEST(Tensor, ImpossibleShapesAreRefused) {
  const auto device = make_cpu_device();
  EXPECT_TRUE(fails_with({"[-1]"}, [&] { Tensor::empty(*device, {-1}, DType::f32); }));
  EXPECT_TRUE(fails_with({"no tensor"}, [&] { Tensor::empty(*device, {1LL << 40, 1LL << 40}, DType::f32); }));
}

}  // namespace
}  // namespace weft::testing
