#include "tests/ops/op_test.h"

namespace weft::testing {
namespace {

WEFT_OP_SUITE(Rearranging);

TEST_P(Rearranging, ReshapeHoldsUnderEverySharding) {
  expect_op([](In x) { return std::vector{reshape(x[0], {-1, 4}), reshape(x[0], {2, 20}), flatten(x[0])}; },
            {{{2, 5, 4}}});
  expect_op(
      [](In x) { return std::vector{reshape(x[0], {2, 2, 1, 3, 2}), reshape(x[0], {6, 4}), reshape(x[0], {3, 8})}; },
      {{{4, 6}}});
  expect_op([](In x) { return reshape(x[0], {}); }, {{{1, 1}}});
  expect_op([](In x) { return flatten(x[0]); }, {ids({2, 5}, 100)});
}

TEST_P(Rearranging, PermuteAndBroadcastHoldUnderEverySharding) {
  expect_op([](In x) { return std::vector{permute(x[0], {2, 0, 1}), transpose(x[0], 0, 1)}; }, {{{2, 5, 4}}});
  expect_op([](In x) { return std::vector{transpose(x[0]), transpose(x[1])}; }, {bf16({5, 2}), ids({2, 4}, 100)});
  expect_op([](In x) { return broadcast_to(x[0], {2, 4, 3, 2}); }, {{{4, 1, 2}}});
}

TEST_P(Rearranging, SliceAndConcatenateHoldUnderEverySharding) {
  expect_op(
      [](In x) {
        return std::vector{slice(x[0], 0, 1, 2), slice(x[0], 1, 1, -1), slice(x[0], -1, 0, 3), slice(x[0], 1, 2, 2)};
      },
      {{{2, 5, 4}}});
  expect_op([](In x) { return slice(x[0], 0, 1, 3); }, {{{5}}});
  expect_op([](In x) { return concatenate({x[0], x[1], x[0]}, 1); }, {{{2, 1, 4}}, {{2, 2, 4}}});
  expect_op([](In x) { return concatenate(x, -1); }, {bf16({5, 2}), bf16({5, 0}), bf16({5, 1})});
}

TEST_P(Rearranging, MovesEachElementToItsPlace) {
  on_mesh({{"x", 2}}, [](const DeviceMesh& mesh) {
    const DTensor x = counting(mesh, {2, 3, 2}, Shard{1});
    expect_values(permute(x, {1, 2, 0}), {3, 2, 2}, {0, 6, 1, 7, 2, 8, 3, 9, 4, 10, 5, 11});
    expect_values(slice(x, 1, -2, 3), {2, 2, 2}, {2, 3, 4, 5, 8, 9, 10, 11});
    expect_values(concatenate({counting(mesh, {2, 1}), counting(mesh, {2, 2})}, 1), {2, 3}, {0, 0, 1, 1, 2, 3});
    expect_values(broadcast_to(counting(mesh, {2, 1}), {2, 2, 2}), {2, 2, 2}, {0, 0, 1, 1, 0, 0, 1, 1});
    expect_values(positions(counting(mesh, {2, 3}, Shard{1})), {2, 3}, {0, 1, 2, 0, 1, 2});
  });
}

TEST_P(Rearranging, KeepsShardsWhereTheyAre) {
  on_mesh({{"x", 2}}, [](const DeviceMesh& mesh) {
    const DTensor x = counting(mesh, {4, 6}, Shard{0});
    EXPECT_EQ(transpose(x).placement("x"), Placement(Shard{1}));
    EXPECT_EQ(flatten(x).placement("x"), Placement(Shard{0, 6}));
    EXPECT_EQ(concatenate({slice(x, 1, 0, 2), x}, 1).placement("x"), Placement(Shard{0}));
    EXPECT_EQ((counting(mesh, {6}, Shard{0}) * x).placement("x"), Placement(Shard{0}));
  });
}

TEST_P(Rearranging, RefusesWhatDoesntFit) {
  on_one_device([](const DeviceMesh& mesh) {
    const DTensor x = counting(mesh, {2, 3});
    EXPECT_TRUE(fails_with({"reshape", "[2, 3]", "[4, -1]"}, [&] { reshape(x, {4, -1}); }));
    EXPECT_TRUE(fails_with({"permute", "[0, 0]"}, [&] { permute(x, {0, 0}); }));
    EXPECT_TRUE(fails_with({"slice", "1 to 4", "[2, 3]"}, [&] { slice(x, 1, 1, 4); }));
    EXPECT_TRUE(fails_with({"concatenate", "[2, 3], [3, 2]"}, [&] { concatenate({x, transpose(x)}, 0); }));
    EXPECT_TRUE(fails_with({"broadcast_to", "[2, 3]", "[3]"}, [&] { broadcast_to(x, {3}); }));
    EXPECT_TRUE(fails_with({"at most 8 dimensions"}, [&] { transpose(counting(mesh, Shape(9, 1))); }));
  });
}

}  // namespace
}  // namespace weft::testing
