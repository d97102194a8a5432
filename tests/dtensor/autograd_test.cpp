#include "tests/support/devices.h"
#include "tests/support/errors.h"
#include "tests/support/values.h"
#include "weft/dtensor/ops.h"

namespace weft::testing {

using namespace detail;

namespace {

WEFT_DEVICE_SUITE(Autograd);

TEST_P(Autograd, AValueUsedManyTimesGetsEveryGradient) {
  on_mesh({{"x", 2}}, [](const DeviceMesh& mesh) {
    const DTensor x = spread(mesh, {3}, {1, 2, 3}, {Shard{0}}).detach(true);
    const DTensor twice = x + x;
    sum(twice * x + twice + x.redistribute(mesh, {Replicate{}})).backward();
    EXPECT_EQ(whole(x.grad()), (Floats{7, 11, 15}));
  });
}

TEST_P(Autograd, AGradientThatTwoValuesShareIsNotChangedForEither) {
  on_mesh({{"x", 1}}, [](const DeviceMesh& mesh) {
    const DTensor a = spread(mesh, {1}, {1}, {Replicate{}}).detach(true), b = a.detach(true);
    const DTensor scaled = a * 10;
    (scaled + (a + b)).backward();
    EXPECT_EQ(a.grad().item(), 11);
    EXPECT_EQ(b.grad().item(), 1);
  });
}

TEST_P(Autograd, ALeafAccumulatesOverPassesWithoutChangingWhatItReturned) {
  on_mesh({{"x", 2}}, [](const DeviceMesh& mesh) {
    const DTensor x = spread(mesh, {2}, {1, 2}, {Shard{0}}).detach(true);
    sum(x * 2).backward();
    const DTensor first = x.grad();
    sum(x * 3).backward();
    EXPECT_EQ(whole(first), (Floats{2, 2}));
    EXPECT_EQ(whole(x.grad()), (Floats{5, 5}));
  });
}

TEST(Tape, ConsumersShareOneGatherWhichBackwardRepeatsAndOneReduction) {
  launch({{"tp", 2}}, {.device = DeviceKind::cpu}, [](const DeviceMesh& mesh) {
    const DTensor x = spread(mesh, {4, 4}, counting(16), {Shard{0}}).detach(true);
    const DTensor weight = x.detach(true);
    const Program program = mesh.device().recorder().record([&] {
      const auto forward = [&](const DTensor& h) { return linear(h, weight) + linear(h, weight); };
      DTensor y = forward(x * 2);
      for (int i = 0; i < 2; ++i) y = y + linear(x.detach() * 3, weight);  // Only the latest two gathers are kept.
      sum(y).backward();
    });
    std::string collectives;
    for (const Instruction& instruction : program)
      collectives += instruction.asynchronous() ? instruction.action.name + ' ' : "";
    EXPECT_EQ(collectives, "all_gather(tp) all_gather(tp) all_gather(tp) all_gather(tp) reduce_scatter(tp) ");
  });
}

TEST(Tape, IsFreedByBackwardAndWithoutItHoweverLong) {
  launch({{"x", 1}}, {.device = DeviceKind::cpu}, [](const DeviceMesh& mesh) {
    const DTensor x = spread(mesh, {1}, {1}, {Replicate{}}).detach(true);
    const size_t before = mesh.device().allocated_bytes();
    DTensor y = x;
    for (int i = 0; i < 10; ++i) y = y * x;
    y.backward();
    EXPECT_EQ(x.grad().item(), 11);
    EXPECT_EQ(mesh.device().allocated_bytes(), before + 2 * Device::kAlignment) << "y and the gradient";

    std::shared_ptr<Node> chain;
    for (int i = 0; i < 100'000; ++i)
      chain = std::make_shared<Node>(mesh.device().recorder(), "", std::vector{Edge{chain}});
  });
}

TEST(Tape, MisuseIsNamed) {
  launch({{"x", 1}}, {.device = DeviceKind::cpu}, [](const DeviceMesh& mesh) {
    const DTensor plain = spread(mesh, {2}, {1, 2}, {Replicate{}}), x = plain.detach(true), shared = x * x;
    EXPECT_TRUE(fails_with({"nothing that needs a gradient"}, [&] { sum(plain).backward(); }));
    EXPECT_TRUE(fails_with({"[2]", "needs a gradient"}, [&] { shared.backward(); }));
    EXPECT_TRUE(fails_with({"swiglu", "input 1", "null"}, [&] { swiglu(x, {}); }));
    EXPECT_TRUE(fails_with({"only a leaf"}, [&] { shared.grad(); }));
    const DTensor first = sum(shared), second = sum(shared);
    first.backward();
    EXPECT_TRUE(fails_with({"run already"}, [&] { first.backward(); }));
    EXPECT_TRUE(fails_with({"run already"}, [&] { second.backward(); }));
    EXPECT_TRUE(fails_with({"run already"}, [&] { sum(shared * 2).backward(); }));
    EXPECT_TRUE(
        fails_with({"linear", "[2]", "[1, 3]"}, [&] { linear(x, spread(mesh, {1, 3}, {1, 2, 3}, {Replicate{}})); }));
  });
}

}  // namespace
}  // namespace weft::testing
