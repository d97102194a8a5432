#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "tests/kernels/rig.h"
#include "tests/support/errors.h"
#include "weft/runtime/shape.h"

namespace weft::testing {
namespace {

WEFT_DEVICE_SUITE(ExpertKernel);

/// Choices from -1, which is no expert, to the last of `experts`.
Matrix random_choices(Rig& rig, int64_t tokens, int64_t top_k, int64_t experts) {
  Matrix choices = rig.random(tokens, top_k);
  for (double& choice : choices.values) choice = std::floor(std::abs(choice) * static_cast<double>(experts + 1)) - 1;
  return choices;
}

/// What `sort_by_expert` should give. The dead rows' sources are -1, as in an output that nothing has written.
struct Routing {
  Routing(const Matrix& choices, int64_t first, int64_t held)
      : offsets(1, held + 1), sources(choices.rows * choices.cols, 1, -1), places(choices.rows, choices.cols, -1) {
    for (int64_t group = 0; group < held; ++group) {
      for (int64_t pair = 0; pair < sources.rows; ++pair) {
        if (choices.values[pair] != static_cast<double>(first + group)) continue;
        places.values[pair] = static_cast<double>(live);
        sources(live++, 0) = static_cast<double>(pair);
      }
      offsets(0, group + 1) = static_cast<double>(live);
    }
  }

  /// Calls body(row, pair) for the live rows of the piece that has `rows`.
  void for_rows(Range rows, const std::function<void(int64_t, int64_t)>& body) const {
    for (int64_t row = rows.begin; row < std::min(rows.end, live); ++row) {
      body(row - rows.begin, static_cast<int64_t>(sources(row, 0)));
    }
  }

  Matrix offsets, sources, places;
  int64_t live = 0;
};

/// Random values for the piece that has `rows`, with NaN in those from `live` on.
Array piece_input(Rig& rig, Range rows, int64_t live, int64_t cols, double scale = 1) {
  Matrix values = rig.random(rows.size(), cols, scale);
  const int64_t kept = std::clamp<int64_t>(live - rows.begin, 0, rows.size());
  std::fill(values.values.begin() + kept * cols, values.values.end(), NAN);
  return rig.array(values, rig.dtype);
}

TEST_P(ExpertKernel, SortsThePairsStablyByExpert) {
  struct Case {
    int64_t tokens, top_k, experts, first, held;
  };
  for_each_rig(launch_options(), [](Rig& rig) {
    if (rig.dtype != DType::f32) return;
    for (const Case& each :
         {Case{0, 2, 3, 0, 3}, {5, 2, 3, 3, 0}, {700, 1, 1, 0, 1}, {411, 3, 7, 2, 3}, {9, 4, 37, 0, 37}}) {
      SCOPED_TRACE(fmt::format("{} tokens, {} experts", each.tokens, each.experts));
      const Matrix choices = random_choices(rig, each.tokens, each.top_k, each.experts);
      const Array offsets = rig.output(1, each.held + 1, DType::i32);
      const Array sources = rig.output(each.tokens * each.top_k, 1, DType::i32);
      const Array places = rig.array(Matrix(each.tokens, each.top_k, 7), DType::i32);
      rig->sort_by_expert({rig.array(choices, DType::i32), offsets, sources, places}, {each.first, each.experts});
      const Routing expected(choices, each.first, each.held);
      EXPECT_EQ(offsets.read().values, expected.offsets.values);
      EXPECT_EQ(sources.read().values, expected.sources.values);
      EXPECT_EQ(places.read().values, expected.places.values);
    }
  });
}

// On CUDA there are then more experts than a block has threads, and than the shortest chunk has pairs.
TEST_P(ExpertKernel, SortsAmongHundredsOfExperts) {
  if (GetParam().linear == LinearKernels::cublas) GTEST_SKIP() << "no library takes part";
  on_mesh({{"x", 1}}, [](const DeviceMesh& mesh) {
    constexpr int64_t kExperts = 520, kTokens = 150, kTopK = 8;
    Rig rig(mesh.device(), {.threads = 1}, DType::f32, false);
    const Matrix choices = random_choices(rig, kTokens, kTopK, kExperts);
    const Array offsets = rig.output(1, kExperts + 1, DType::i32), places = rig.output(kTokens, kTopK, DType::i32);
    rig->sort_by_expert({rig.array(choices, DType::i32), offsets, rig.output(kTokens * kTopK, 1, DType::i32), places},
                        {0, kExperts});
    const Routing expected(choices, 0, kExperts);
    EXPECT_EQ(offsets.read().values, expected.offsets.values);
    EXPECT_EQ(places.read().values, expected.places.values);
  });
}

TEST_P(ExpertKernel, RefusesAChoicePastTheLastExpert) {
  for_each_rig(launch_options(), [](Rig& rig) {
    Matrix choices(2, 2);
    choices.values = {0, 1, 1, 4};
    const Array places = rig.output(2, 2, DType::i32), out = rig.array(Matrix(2, 3), DType::f32);
    const auto sort = [&] {
      rig->sort_by_expert(
          {rig.array(choices, DType::i32), rig.output(1, 2, DType::i32), rig.output(4, 1, DType::i32), places}, {0, 4});
    };
    if (rig.device().kind() == DeviceKind::cpu) {
      EXPECT_TRUE(fails_with({"token 1", "expert 4", "0 to 3"}, sort));
      return;
    }
    sort();
    rig->combine({rig.array(Matrix(4, 3, 2), rig.dtype), places, out.accumulating()}, {.top_k = 2});
    Matrix expected(2, 3);
    expected.values = {2, 2, 2, NAN, NAN, NAN};
    EXPECT_TRUE(is_near(out, expected));
  });
}

/// Calls body(routing, rows, cols) for pieces that are live, partly dead, dead and empty, and for a rank with no
/// experts.
void for_each_piece(Rig& rig, const std::function<void(const Routing&, Range, int64_t)>& body) {
  const Matrix choices = random_choices(rig, 11, 3, 5);
  const Routing routing(choices, 1, 3);
  ASSERT_GT(routing.live, 10);
  const int64_t live = routing.live;
  for (const auto& [rows, cols] : {std::pair{Range{0, 9}, 531},
                                   {{3, live + 4}, 40},
                                   {{live - 1, live + 30}, 5},
                                   {{live, live + 3}, 8},
                                   {{2, 2}, 8},
                                   {{0, 9}, 0}}) {
    SCOPED_TRACE(fmt::format("rows {} to {}, {} columns", rows.begin, rows.end, cols));
    body(routing, rows, cols);
  }
  body(Routing(choices, 5, 0), {0, 4}, 8);
}

TEST_P(ExpertKernel, DispatchesEachTokenToItsLiveRows) {
  for_each_rig(launch_options(), [](Rig& rig) {
    for_each_piece(rig, [&](const Routing& routing, Range rows, int64_t cols) {
      const Array x = rig.input(routing.places.rows, cols), out = rig.output(rows.size(), cols);
      const int64_t top_k = routing.places.cols;
      rig->dispatch({x, rig.array(routing.sources, DType::i32), rig.array(routing.offsets, DType::i32), out},
                    {rows.begin, top_k});
      Matrix expected = out.initial();
      routing.for_rows(rows, [&](int64_t row, int64_t pair) {
        for (int64_t col = 0; col < cols; ++col) expected(row, col) = x.initial()(pair / top_k, col);
      });
      EXPECT_TRUE(is_near(out, expected, 0));
    });
  });
}

TEST_P(ExpertKernel, CombinesEachTokensRowsInThePiece) {
  for_each_rig(launch_options(), [](Rig& rig) {
    for_each_piece(rig, [&](const Routing& routing, Range rows, int64_t cols) {
      const Array piece = piece_input(rig, rows, routing.live, cols), places = rig.array(routing.places, DType::i32);
      const int64_t top_k = routing.places.cols;
      Matrix expected(routing.places.rows, cols);
      routing.for_rows(rows, [&](int64_t row, int64_t pair) {
        for (int64_t col = 0; col < cols; ++col) expected(pair / top_k, col) += piece.initial()(row, col);
      });
      rig.expect_writes_and_adds(expected, cols == 40 ? DType::f32 : rig.dtype,
                                 [&](View out) { rig->combine({piece, places, out}, {rows.begin, top_k}); });
    });
  });
}

void expect_expert_swiglu(Rig& rig, const Routing& routing, Range rows, int64_t cols) {
  const auto input = [&] { return piece_input(rig, rows, routing.live, cols, 3); };
  const auto output = [&] { return rig.output(rows.size(), cols); };
  const Array gate = input(), up = input(), grad = input();
  const Array weights = rig.array(rig.random(routing.places.rows, routing.places.cols), DType::f32);
  const Array grad_weights = rig.output(routing.places.rows, routing.places.cols, DType::f32);
  const Array sources = rig.array(routing.sources, DType::i32), offsets = rig.array(routing.offsets, DType::i32);

  Matrix result(rows.size(), cols, NAN), by_gate = result, by_up = result, by_weight = grad_weights.initial();
  routing.for_rows(rows, [&](int64_t row, int64_t pair) {
    by_weight.values[pair] = 0;
    for (int64_t col = 0; col < cols; ++col) {
      const double g = gate.initial()(row, col), u = up.initial()(row, col), w = weights.initial().values[pair];
      const double e = std::exp(-g), silu = g / (1 + e), slope = (1 + e + g * e) / ((1 + e) * (1 + e));
      result(row, col) = silu * u * w;
      by_gate(row, col) = grad.initial()(row, col) * slope * u * w;
      by_up(row, col) = grad.initial()(row, col) * silu * w;
      by_weight.values[pair] += grad.initial()(row, col) * silu * u;
    }
  });

  const ExpertPiece piece{rows.begin, routing.places.cols};
  const Array out = output(), grad_gate = output(), grad_up = output();
  rig->expert_swiglu({gate, up, weights, sources, offsets, out}, piece);
  EXPECT_TRUE(is_near(out, result));
  rig->expert_swiglu_backward({grad, gate, up, weights, sources, offsets, grad_gate, grad_up}, piece);
  EXPECT_TRUE(is_near(grad_gate, by_gate));
  EXPECT_TRUE(is_near(grad_up, by_up));

  rig->expert_swiglu_backward({grad, gate, up, weights, sources, offsets, gate, up, grad_weights, grad}, piece);
  EXPECT_TRUE(is_near(gate, by_gate));
  EXPECT_TRUE(is_near(up, by_up));
  EXPECT_TRUE(is_near(grad, result));
  EXPECT_TRUE(is_near(grad_weights, by_weight));
}

TEST_P(ExpertKernel, WeighsSwiGluInBothDirectionsAndInPlace) {
  for_each_rig(launch_options(),
               [](Rig& rig) { for_each_piece(rig, std::bind_front(expect_expert_swiglu, std::ref(rig))); });
}

/// Experts whose weights are [out, in], with so many rows each, and one piece of those rows.
struct GroupedShape {
  std::vector<int64_t> sizes;
  Range rows;
  int64_t in, out;

  int64_t groups() const { return std::ssize(sizes); }
  int64_t start(int64_t group) const { return std::accumulate(sizes.begin(), sizes.begin() + group, int64_t{0}); }
  Array offsets(const Rig& rig) const {
    Matrix values(1, groups() + 1);
    for (int64_t group = 0; group <= groups(); ++group) values(0, group) = static_cast<double>(start(group));
    return rig.array(values, DType::i32);
  }
};

/// The three products of a linear layer.
void expect_grouped_gemms(Rig& rig, const GroupedShape& shape) {
  SCOPED_TRACE(fmt::format("groups of {}, rows {} to {}", shape.sizes, shape.rows.begin, shape.rows.end));
  const int64_t live = shape.start(shape.groups()), first_row = shape.rows.begin, rows = shape.rows.size();
  const Array x = piece_input(rig, shape.rows, live, shape.in), grad = piece_input(rig, shape.rows, live, shape.out);
  const Array weights = rig.input(shape.groups() * shape.out, shape.in), offsets = shape.offsets(rig);

  Matrix y(rows, shape.out, NAN), grad_x(rows, shape.in, NAN), grad_weights(shape.groups() * shape.out, shape.in);
  for (int64_t group = 0; group < shape.groups(); ++group) {
    const int64_t begin = std::clamp<int64_t>(shape.start(group) - first_row, 0, rows);
    const int64_t size = std::clamp<int64_t>(shape.start(group + 1) - first_row, 0, rows) - begin;
    const Matrix weight = reference::block(weights.initial(), group * shape.out, 0, shape.out, shape.in);
    const Matrix own_x = reference::block(x.initial(), begin, 0, size, shape.in);
    const Matrix own_grad = reference::block(grad.initial(), begin, 0, size, shape.out);
    const auto put = [](const Matrix& part, Matrix& whole, int64_t row) {
      std::ranges::copy(part.values, whole.values.begin() + row * whole.cols);
    };
    put(reference::product(own_x, weight, {.transpose_b = true}), y, begin);
    put(reference::product(own_grad, weight, {}), grad_x, begin);
    put(reference::product(own_grad, own_x, {.transpose_a = true}), grad_weights, group * shape.out);
  }

  const Array written = rig.output(rows, shape.out), added = piece_input(rig, shape.rows, live, shape.in);
  rig->grouped_gemm({x, weights, offsets, written}, {.transpose_b = true, .first_row = first_row});
  EXPECT_TRUE(is_near(written, y, 4e-6));
  rig->grouped_gemm({grad, weights, offsets, added.accumulating()}, {.first_row = first_row});
  EXPECT_TRUE(is_near(added, grad_x + added.initial(), 4e-6));
  rig.expect_writes_and_adds(
      grad_weights, shape.in % 2 == 0 ? DType::f32 : rig.dtype,
      [&](View out) { rig->grouped_gemm({grad, x, offsets, out}, {.transpose_a = true, .first_row = first_row}); },
      4e-6);
}

TEST_P(ExpertKernel, MultipliesEachGroupByItsOwnMatrix) {
  if (GetParam().linear == LinearKernels::cublas) GTEST_SKIP() << "no library takes part";
  for_each_rig(launch_options(), [](Rig& rig) {
    for (const GroupedShape& shape : {GroupedShape{{3, 0, 140, 17}, {0, 165}, 24, 40},
                                      {{9, 20, 1, 30}, {13, 45}, 19, 7},
                                      {{2, 3}, {0, 5}, 136, 8},
                                      {{2, 3}, {0, 5}, 8, 131},
                                      {{5, 4}, {9, 20}, 8, 8},
                                      {{5, 4}, {0, 0}, 8, 8},
                                      {{5, 4}, {0, 12}, 0, 8},
                                      {{5, 4}, {0, 12}, 8, 0},
                                      {{}, {0, 4}, 8, 8}}) {
      expect_grouped_gemms(rig, shape);
    }
  });
}

// On CUDA a block then takes several groups of the weights' gradient.
TEST_P(ExpertKernel, MultipliesManyGroupsOfWhichMostAreEmpty) {
  on_mesh({{"x", 1}}, [](const DeviceMesh& mesh) {
    Rig rig(mesh.device(), {.threads = 2}, DType::bf16, false);
    std::vector<int64_t> sizes(40);
    sizes[1] = sizes[33] = sizes[39] = 3;
    expect_grouped_gemms(rig, {sizes, {0, 10}, 8, 8});
  });
}

TEST_P(ExpertKernel, SharesUnevenGroupsAmongAnyNumberOfThreads) {
  if (GetParam().device != DeviceKind::cpu) GTEST_SKIP() << "the CPU's threads";
  const auto device = make_cpu_device();
  for (const int threads : {2, 7}) {
    Rig rig(*device, {.threads = threads}, DType::bf16, threads == 7);
    expect_grouped_gemms(rig, {{0, 610, 5, 90}, {0, 710}, 65, 70});
  }
}

TEST_P(ExpertKernel, AllocatesNothingWhenTheRoutingChanges) {
  if (GetParam().device != DeviceKind::cpu) GTEST_SKIP() << "only the CPU needs scratch memory";
  const auto device = make_cpu_device();
  for (const bool transpose_a : {false, true}) {
    Rig rig(*device, {.threads = 1}, DType::bf16, false);
    const int64_t rows = 2500, depth = transpose_a ? 4 : 260;
    const Array piece = rig.array(Matrix(rows, depth), rig.dtype), other = rig.input(rows, 4);
    const Array stack = rig.input(2 * depth, 4);
    const auto run = [&](int64_t first, int64_t second) {
      const Array offsets = GroupedShape{.sizes = {first, second}}.offsets(rig);
      rig->grouped_gemm({piece, transpose_a ? other : stack, offsets, transpose_a ? stack.accumulating() : other},
                        {.transpose_a = transpose_a});
    };
    run(0, 0);
    const size_t bytes = device->allocated_bytes();
    for (const int64_t first : {1, 256, 512, 2048, 2500}) run(first, rows - first);
    EXPECT_EQ(device->allocated_bytes(), bytes);
  }
}

}  // namespace
}  // namespace weft::testing
