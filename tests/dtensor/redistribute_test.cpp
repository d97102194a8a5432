#include "tests/support/devices.h"
#include "tests/support/errors.h"
#include "tests/support/values.h"
#include "weft/dtensor/ops.h"
#include "weft/dtensor/route.h"

namespace weft::testing {

using namespace detail;

namespace {

WEFT_DEVICE_SUITE(Redistribute);

Layout draw_layout(Draws& draws, const MeshShape& mesh, size_t ndim) {
  Layout layout = Layout::replicated(ndim);
  for (int axis = 0; axis < std::ssize(mesh); ++axis) {
    const int choice = draws.between(ndim > 0 ? 0 : 2, 3);
    if (mesh[axis].size == 1 || choice == 3) continue;
    if (choice == 2) {
      layout.partial |= axis_bit(axis);
      continue;
    }
    auto& splits = layout.dims[draws.between(0, static_cast<int>(ndim) - 1)];
    const Split split{axis, draws.between(0, 3), draws.one_in(8) ? draws.between(0, mesh[axis].size - 1) : -1};
    splits.insert(splits.begin() + draws.between(0, static_cast<int>(splits.size())), split);
  }
  return layout;
}

/// This rank's part of `values`, worked out element by element. On a partial axis of n ranks, the first has n times
/// the value and each of the others its negative.
DTensor place_by_hand(const DeviceMesh& mesh, const Shape& shape, const Floats& values, const Layout& layout) {
  float share = 1;
  for (int axis = 0; axis < mesh.ndim(); ++axis) {
    const DeviceMesh line = mesh.root_axis(axis);
    if (layout.partial & axis_bit(axis)) share *= line.rank() == 0 ? static_cast<float>(line.size()) : -1;
  }
  std::vector<Range> ranges(shape.size());
  for (size_t dim = 0; dim < shape.size(); ++dim) ranges[dim] = layout.local_range(mesh, shape, dim);
  Floats local;
  for (int64_t flat = 0; flat < std::ssize(values); ++flat) {
    bool here = true;
    for (int64_t dim = std::ssize(shape) - 1, rest = flat; dim >= 0; rest /= shape[dim--]) {
      here &= ranges[dim].begin <= rest % shape[dim] && rest % shape[dim] < ranges[dim].end;
    }
    if (here) local.push_back(values[flat] * share);
  }
  return {Tensor::from_values(mesh.device(), layout.local_shape(mesh, shape), local), mesh, shape, layout};
}

TEST_P(Redistribute, KeepsValuesAndGradientsBetweenRandomLayouts) {
  const bool on_cpu = GetParam().device == DeviceKind::cpu;
  for (int seed = 0; seed < (on_cpu ? 40 : 4); ++seed) {
    Draws mesh_draws(seed);
    MeshShape shape;
    for (int ranks = 1; shape.size() < 4 && (shape.empty() || !mesh_draws.one_in(5)); ranks *= shape.back().size) {
      shape.push_back({fmt::format("axis{}", shape.size()), mesh_draws.between(1, std::min(4, 16 / ranks))});
    }
    on_mesh(shape, [&](const DeviceMesh& mesh) {
      Draws draws(seed + 1000);
      for (int round = 0; round < (on_cpu ? 10 : 4); ++round) {
        Shape extents(draws.between(0, 3));
        for (int64_t& extent : extents) extent = draws.between(1, 7);
        const Floats values = draws.integers(product(extents)), gradient = draws.integers(product(extents));
        const Layout from = draw_layout(draws, shape, extents.size()), to = draw_layout(draws, shape, extents.size());
        SCOPED_TRACE(fmt::format("seed {}: {} on {}, from {} to {}", seed, to_string(extents), to_string(shape),
                                 to_string(from, mesh), to_string(to, mesh)));

        const DTensor x = place_by_hand(mesh, extents, values, from).detach(true);
        const DTensor y = x.redistribute(to);
        EXPECT_EQ(y.layout(), to);
        EXPECT_EQ(y.redistribute({to.dims}).to_local().values(),
                  place_by_hand(mesh, extents, values, {to.dims}).to_local().values());
        y.backward(place_by_hand(mesh, extents, gradient, draw_layout(draws, shape, extents.size())));
        EXPECT_EQ(x.grad().to_local().values(),
                  place_by_hand(mesh, extents, gradient, {from.dims}).to_local().values());
      }
    });
  }
}

TEST_P(Redistribute, ALaterSplitCutsThePiecesOfAnEarlierOne) {
  on_mesh({{"dp", 2}, {"tp", 2}}, [](const DeviceMesh& mesh) {
    for (int length = 1; length <= 9; ++length) {
      const DTensor x = spread(mesh["tp"], {length}, counting(length), {Shard{0}}).redistribute(mesh["dp"], {Shard{0}});
      EXPECT_EQ(whole(x), counting(length));
      const Floats of_six[2][2] = {{{0, 1}, {2}}, {{3, 4}, {5}}};
      if (length != 6) continue;
      EXPECT_EQ(x.to_local().values(), of_six[mesh["tp"].rank()][mesh["dp"].rank()]);
    }
  });
}

TEST_P(Redistribute, AFlattenedMeshShardsOverAllItsAxes) {
  on_mesh({{"a", 2}, {"b", 2}}, [](const DeviceMesh& mesh) {
    const DTensor x = spread(mesh.flatten("all"), {10}, counting(10), {Shard{0}});
    EXPECT_EQ(x.local_range(0), (std::vector<Range>{{0, 3}, {3, 5}, {5, 8}, {8, 10}}[mesh.rank()]));
    EXPECT_EQ(x.placement("b"), Placement{Shard{0}});
  });
}

TEST_P(Redistribute, DistributeTakesTheFirstRanksValuesAndFromLocalAddsUpExtents) {
  on_mesh({{"x", 3}}, [](const DeviceMesh& mesh) {
    const Floats mine(4, static_cast<float>(mesh.rank() + 1));
    EXPECT_EQ(whole(spread(mesh, {4}, mine, {Replicate{}})), Floats(4, 1));
    EXPECT_EQ(whole(spread(mesh, {4}, mine, {Partial{}})), Floats(4, 1));

    const int64_t length = mesh.rank() == 2 ? 1 : 2;
    const Tensor local = Tensor::from_values(mesh.device(), {length}, std::span(mine).first(length));
    EXPECT_EQ(whole(DTensor::from_local(local, mesh, {Shard{0}})), (Floats{1, 1, 2, 2, 3}));
    EXPECT_EQ(DTensor::from_local(local.slice({0, 1}), mesh, {Partial{}}).item(), 6);
  });
}

TEST_P(Redistribute, Bf16WidenedToF32IsSummedExactly) {
  on_mesh({{"x", 4}}, [](const DeviceMesh& mesh) {
    const Tensor local = Tensor::from_values(mesh.device(), {1}, Floats{mesh.rank() == 0 ? 256.0F : 1.0F}, DType::bf16);
    EXPECT_EQ(cast(DTensor::from_local(local, mesh, {Partial{}}), DType::f32).item(), 259);
  });
}

TEST(Layouts, GrainsAreBalancedAndOtherSplitsTrail) {
  const auto sizes = [](Split split, int64_t extent) {
    Shape result;
    for (int i = 0; i < 4; ++i) result.push_back(split.piece({0, extent}, i, 4).size());
    return result;
  };
  EXPECT_EQ(sizes({}, 9), (Shape{3, 3, 3, 0}));
  EXPECT_EQ(sizes({.grain = 64}, 9 * 64), (Shape{192, 128, 128, 128}));
  EXPECT_EQ(sizes({.owner = 2}, 9), (Shape{0, 0, 9, 0}));
}

TEST(Layouts, RoutesUseTheCheapestCollective) {
  using Kind = Hop::Kind;
  const auto kinds = [](const Layout& from, const Layout& to) {
    std::vector<Kind> result;
    for (const Hop& hop : route({{"a", 2}, {"b", 2}}, {8, 8}, from, to)) result.push_back(hop.kind);
    return result;
  };
  const Layout rows{{{Split{0}}, {}}}, columns{{{}, {Split{0}}}}, partial{{{}, {}}, 0b11};
  EXPECT_EQ(kinds(rows, columns), std::vector{Kind::all_to_all});
  EXPECT_EQ(kinds(partial, rows), (std::vector{Kind::reduce_scatter, Kind::all_reduce}));
  EXPECT_TRUE(kinds(rows, {{{Split{0, 4}}, {}}}).empty());
}

TEST(Layouts, ArePrintedAndDrawn) {
  launch({{"dp", 2}, {"tp", 2}}, {.device = DeviceKind::cpu}, [](const DeviceMesh& mesh) {
    const DTensor x = spread(mesh, {3, 4}, counting(12), {Shard{0}, Replicate{}});
    if (mesh.rank() != 3) return;
    EXPECT_EQ(to_string(x), "f32[3, 4] with Shard(0) on dp; rank 3 holds [2:3, 0:4]");
    EXPECT_EQ(draw_sharding(x),
              "            0:4\n"
              "          +-----------+\n"
              "      0:2 | rank 0, 1 |\n"
              "          +-----------+\n"
              "      2:3 | rank 2, 3 |\n"
              "          +-----------+\n");
  });
}

TEST(Layouts, MistakesAreNamed) {
  launch({{"x", 2}}, {.device = DeviceKind::cpu}, [](const DeviceMesh& mesh) {
    const Tensor four = Tensor::zeros(mesh.device(), {4}, DType::f32);
    EXPECT_TRUE(
        fails_with({"one placement for each", "got 2"}, [&] { distribute_tensor(four, mesh, {Shard{}, Shard{}}); }));
    EXPECT_TRUE(fails_with({"Shard(1)", "1 dimensions"}, [&] { distribute_tensor(four, mesh, {Shard{1}}); }));
    EXPECT_TRUE(fails_with({"[4]", "[6]"}, [&] { DTensor::from_local(four, mesh, {Shard{0}}, Shape{6}); }));
    EXPECT_TRUE(fails_with({"[4]", "one element"}, [&] { distribute_tensor(four, mesh, {Shard{0}}).item(); }));
  });
}

}  // namespace
}  // namespace weft::testing
