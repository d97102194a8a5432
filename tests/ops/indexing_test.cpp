// The ops that find or follow indices along a dimension, and log_softmax.

#include <algorithm>
#include <cmath>
#include <random>

#include "tests/ops/op_test.h"
#include "tests/support/allocations.h"
#include "weft/dtensor/emit.h"
#include "weft/runtime/executable.h"

namespace weft::testing {
namespace {

WEFT_OP_SUITE(Topk);
WEFT_OP_SUITE(Gather);
WEFT_OP_SUITE(LogSoftmax);

/// Whole numbers below `limit`, so that they repeat and their sums are exact.
template <class T>
std::vector<T> drawn_below(int64_t count, int64_t limit) {
  std::mt19937 engine(count + limit);
  std::vector<T> values(count);
  for (T& value : values) value = static_cast<T>(engine() % limit);
  return values;
}

TEST_P(Topk, HoldsUnderEverySharding) {
  const auto along_each = [](In x) {
    const auto [top, top_at] = topk(x[0], 3);
    const auto [bottom, bottom_at] = topk(x[0], 2, 0, false);
    const auto [largest, largest_at] = max(x[0], 1);
    return std::vector{top, top_at, bottom, bottom_at, largest, largest_at, argmax(x[0], 2, true)};
  };
  expect_op(along_each, {distinct({2, 4, 5})});
  expect_op([](In x) { return std::vector{max(x[0]), argmax(x[0])}; }, {distinct({2, 4, 5})});
  // These have many ties, which every mesh must break alike.
  expect_op(along_each, {ids({2, 4, 5}, 3)});
  expect_op([](In x) { return std::vector{max(x[0]), max(x[0], -1).values}; },
            {{{5, 4}, DType::bf16, drawn_below<float>(20, 3)}});
}

TEST_P(Topk, AgreesWithAStableSort) {
  LaunchOptions options = launch_options();
  options.kernels.threads = 3;
  launch({{"x", 1}}, options, [](const DeviceMesh& mesh) {
    for (const auto [rows, cols, k] : {std::array<int64_t, 3>{3, 33, 33}, {2, 4500, 1}, {1, 33000, 3}, {0, 4, 2}}) {
      Floats values = drawn_below<float>(rows * cols, cols / 3);
      for (float& value : values) value -= 5;
      for (const bool largest : {true, false}) {
        std::vector<int32_t> expected;
        for (int64_t row = 0; row < rows; ++row) {
          std::vector<int32_t> order(cols);
          std::iota(order.begin(), order.end(), 0);
          const float* const line = &values[row * cols];
          std::stable_sort(order.data(), order.data() + cols,
                           [&](int32_t a, int32_t b) { return largest ? line[a] > line[b] : line[a] < line[b]; });
          expected.insert(expected.end(), order.begin(), order.begin() + k);
        }
        expect_integers(topk(tensor(mesh, {rows, cols}, values), k, -1, largest).indices, expected);
      }
    }
  });
}

TEST_P(Topk, PutsNaNFirstAndBreaksTiesAsPyTorchDoes) {
  on_mesh({{"x", 3}}, [](const DeviceMesh& mesh) {
    const Floats values{1, NAN, INFINITY, -NAN, -0.0F, 0, -1, 0, -INFINITY, -INFINITY, -INFINITY, -INFINITY};
    const DTensor x = tensor(mesh, {3, 4}, values, Shard{1}).detach(true);
    const auto [top, at] = max(x, 1);
    sum(top).backward();
    expect_values(top, {3}, {NAN, 0, -INFINITY});
    expect_integers(at, {1, 0, 0});
    expect_values(x.grad(), {3, 4}, {0, 1, 0, 0, 1, 0, 0, 0, 1, 0, 0, 0});
    expect_integers(topk(x, 3, 1, false).indices, {0, 2, 1, 2, 0, 1, 0, 1, 2});
    expect_integers(argmax(x), {1});

    for (const float winner : {7.0F, INFINITY, NAN}) {
      const DTensor y = tensor(mesh, {2, 2}, {winner, 1, 2, winner}, Shard{1}).detach(true), whole = max(y);
      whole.backward();
      expect_values(whole, {}, {winner});
      expect_values(y.grad(), {2, 2}, {0.5, 0, 0, 0.5});
    }
    const DTensor large = id_tensor(mesh, {3}, {INT32_MIN, 1 << 24, (1 << 24) + 1}).redistribute(mesh, {Shard{0}});
    expect_integers(max(large), {(1 << 24) + 1});
    expect_integers(topk(large, 3).indices, {2, 1, 0});
    EXPECT_TRUE(fails_with({"topk", "5 of the 4", "[3, 4]"}, [&] { topk(x, 5); }));
    EXPECT_TRUE(fails_with({"argmax", "1 of the 0"}, [&] { argmax(slice(x, 0, 0, 0), 0); }));
  });
}

TEST_P(Gather, HoldsUnderEverySharding) {
  expect_op([](In x) { return std::vector{gather(x[0], 0, x[1]), gather(x[0], -1, x[1])}; },
            {{{5, 4}}, ids({5, 4}, 4)});
  expect_op([](In x) { return gather(x[0], 1, x[1]); }, {bf16({2, 4, 3}), ids({2, 5, 2}, 4)});
  expect_op([](In x) { return std::vector{scatter_add(x[0], 0, x[1], x[2]), scatter_add(x[0], 1, x[1], x[0])}; },
            {{{5, 4}}, ids({5, 2}, 4), {{5, 2}}});
  expect_op([](In x) { return scatter_add(x[0], 1, x[1], x[2]); },
            {bf16({2, 4, 2}), ids({2, 5, 2}, 4), bf16({2, 5, 2})});
  expect_op([](In x) { return gather(scatter_add(x[0], 0, x[1], x[1]), 0, x[1]); }, {ids({4}, 9), ids({5}, 4)});
}

TEST_P(Gather, AgreesWithPlainLoops) {
  LaunchOptions options = launch_options();
  options.kernels.threads = 3;
  launch({{"x", 1}}, options, [](const DeviceMesh& mesh) {
    for (const auto [blocks, size, picks, inner] :
         {std::array<int64_t, 4>{1, 7, 100, 1}, {2, 50, 70, 2}, {3, 4, 20, 600}, {5, 3, 0, 2}}) {
      const Floats x = drawn_below<float>(blocks * size * inner, 100);
      const Floats source = drawn_below<float>(blocks * picks * inner, 100);
      const auto index = drawn_below<int32_t>(blocks * picks * inner, size);
      Floats taken, added = x;
      for (int64_t at = 0; at < std::ssize(index); ++at) {
        const int64_t place = (at / (picks * inner) * size + index[at]) * inner + at % inner;
        taken.push_back(x[place]);
        added[place] += source[at];
      }
      const Shape whole{blocks, size, inner}, picked{blocks, picks, inner};
      const DTensor on_device = tensor(mesh, whole, x), where_to = id_tensor(mesh, picked, index);
      EXPECT_EQ(gather(on_device, 1, where_to).full_tensor().values(), taken);
      EXPECT_EQ(scatter_add(on_device, 1, where_to, tensor(mesh, picked, source)).full_tensor().values(), added);
    }
  });
}

TEST_P(Gather, RefusesAnIndexThatDoesNotFit) {
  on_one_device([](const DeviceMesh& mesh) {
    const DTensor x = counting(mesh, {2, 3});
    for (const int32_t bad : {3, -1}) {
      const DTensor index = id_tensor(mesh, {2, 1}, {0, bad});
      if (on_cpu()) {
        const std::string named = "index " + std::to_string(bad);
        EXPECT_TRUE(fails_with({"gather", named, "dimension of 3"}, [&] { gather(x, 1, index); }));
        EXPECT_TRUE(fails_with({"scatter_add", named, "dimension of 3"}, [&] { scatter_add(x, 1, index, x); }));
      } else {
        expect_values(gather(x, 1, index), {2, 1}, {0, NAN});
        expect_values(sum(scatter_add(x, 1, index, x), {1}), {2}, {3, NAN});
      }
    }
    EXPECT_TRUE(fails_with({"gather", "i32", "f32"}, [&] { gather(x, 1, x); }));
    EXPECT_TRUE(fails_with({"gather", "[3, 1]", "[2, 3]"}, [&] { gather(x, 1, full(mesh, {3, 1}, 0)); }));
    EXPECT_TRUE(fails_with({"scatter_add", "[2, 4]", "[2, 3]"}, [&] { scatter_add(x, 1, full(mesh, {2, 4}, 0), x); }));
  });
}

TEST_P(Gather, AndTopkReplayWithoutAllocating) {
  if (!on_cpu()) GTEST_SKIP() << "the emulated GPU allocates for each launch";
  on_one_device([](const DeviceMesh& mesh) {
    const DTensor x = counting(mesh, {2, 4}), result = counting(mesh, {2, 4});
    const auto keep_best_two = [&] {
      const auto [values, indices] = topk(log_softmax(x), 2);
      const DTensor kept = scatter_add(full_like(x, 0), 1, indices, where(values < 0, gather(x, 1, indices), 0));
      emit_copy(mesh, (kept + arange(mesh, 4) * sum(indices == 3)).to_local(), write_to(result.to_local()));
    };
    detail::Executable program(mesh.device(), mesh.device().recorder().record(keep_best_two));
    program.run();
    x.to_local().set_values(Floats{9, 8, 1, 2, 0, 5, 0, 6});
    const int64_t before = allocations_so_far();
    program.run();
    EXPECT_EQ(allocations_so_far(), before);
    expect_values(result, {2, 4}, {9, 9, 2, 3, 0, 6, 2, 9});
  });
}

TEST_P(LogSoftmax, HoldsUnderEverySharding) {
  expect_op([](In x) { return std::vector{log_softmax(x[0]), log_softmax(x[0], 0)}; }, {{{2, 2, 5}}});
  expect_op([](In x) { return log_softmax(x[0], 1); }, {bf16({2, 4})});
}

TEST_P(LogSoftmax, AgreesWithFp64AndLeavesTheClassesSharded) {
  on_mesh({{"x", 3}}, [](const DeviceMesh& mesh) {
    constexpr int64_t kClasses = 1000;
    Floats logits = drawn_below<float>(2 * kClasses, 30), expected;
    for (int64_t i = kClasses; i < 2 * kClasses; ++i) logits[i] = i < 1400 ? -INFINITY : logits[i] + 1e6F;
    for (const int64_t first : {int64_t{0}, kClasses}) {
      const std::span row(&logits[first], kClasses);
      const double top = std::ranges::max(row);
      double total = 0;
      for (const float logit : row) total += std::exp(logit - top);
      for (const float logit : row) expected.push_back(static_cast<float>(logit - top - std::log(total)));
    }
    const DTensor result = log_softmax(tensor(mesh, {2, kClasses}, logits, Shard{1}));
    EXPECT_EQ(result.placement("x"), Placement(Shard{1}));
    expect_values(result, {2, kClasses}, expected);
    const DTensor broken = tensor(mesh, {3, 2}, {0, NAN, 0, INFINITY, -INFINITY, -INFINITY}, Shard{1});
    expect_values(log_softmax(broken), {3, 2}, Floats(6, NAN));
  });
}

}  // namespace
}  // namespace weft::testing
