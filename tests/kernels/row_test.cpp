#include <algorithm>
#include <array>

#include "tests/kernels/rig.h"
#include "tests/support/errors.h"

namespace weft::testing {
namespace {

WEFT_DEVICE_SUITE(NormKernel);
WEFT_DEVICE_SUITE(RopeKernel);
WEFT_DEVICE_SUITE(EmbeddingKernel);
WEFT_DEVICE_SUITE(LossKernel);

/// Rows, runs in a row, and a run's width. The last are too wide for a GPU's registers in f32, and then in bf16.
constexpr std::array<int64_t, 3> kNormShapes[] = {
    {0, 1, 8},     {3, 0, 8},    {2, 1, 1},    {5, 1, 37},    {9, 3, 16},   {4, 5, 6},
    {33, 1, 1032}, {7, 5, 64},   {3, 9, 128},  {9, 1, 576},   {9, 1, 896},  {5, 1, 2048},
    {3, 1, 3072},  {3, 1, 4096}, {2, 1, 8192}, {1, 1, 16384}, {4, 1, 16392}};
constexpr float kEpsilon = 0.01F;

TEST_P(NormKernel, NormalisesRowsOrHeads) {
  for_each_rig(launch_options(), [](Rig& rig) {
    for (const auto [rows, runs, width] : kNormShapes) {
      const Array x = rig.input(rows, runs * width), weight = rig.input(1, width);
      const Array out = rig.output(rows, runs * width), inverse_rms = rig.output(rows, runs, DType::f32);
      rig->layer_norm({.x = x, .weight = weight, .out = out, .inverse_rms = inverse_rms}, {kEpsilon});
      const reference::Norm expected = reference::rms_norm(x.initial(), weight.initial(), x.initial(), kEpsilon);
      EXPECT_TRUE(is_near(out, expected.out));
      EXPECT_TRUE(is_near(inverse_rms, expected.inverse_rms));
    }
  });
}

TEST_P(NormKernel, AddsTheResidualAndNormalisesTheRoundedTotal) {
  for_each_rig(launch_options(), [](Rig& rig) {
    for (const auto [rows, runs, width] : kNormShapes) {
      const int64_t cols = runs * width;
      const Array x = rig.input(rows, cols), residual = rig.input(rows, cols), weight = rig.input(1, width);
      const Array total = rig.output(rows, cols), out = rig.output(rows, cols);
      rig->layer_norm({.x = x,
                       .residual = residual,
                       .weight = weight,
                       .total = total,
                       .out = out,
                       .inverse_rms = rig.output(rows, runs, DType::f32)},
                      {kEpsilon});
      EXPECT_TRUE(is_near(total, x.initial() + residual.initial(), 0));
      EXPECT_TRUE(is_near(out, reference::rms_norm(total.read(), weight.initial(), x.initial(), kEpsilon).out));
    }
  });
}

TEST_P(NormKernel, AddsABiasWithoutCentring) {
  for_each_rig(launch_options(), [](Rig& rig) {
    const Array x = rig.input(3, 64), weight = rig.input(1, 64), bias = rig.input(1, 64), out = rig.output(3, 64);
    rig->layer_norm({.x = x, .weight = weight, .bias = bias, .out = out, .inverse_rms = rig.output(3, 1, DType::f32)},
                    {kEpsilon});
    const reference::Norm expected = reference::rms_norm(x.initial(), weight.initial(), x.initial(), kEpsilon);
    EXPECT_TRUE(is_near(out, expected.out + bias.initial()));
  });
}

TEST_P(NormKernel, TakesHeadsFromSomeColumnsOfAWiderMatrix) {
  for_each_rig(launch_options(), [](Rig& rig) {
    const Array joint = rig.input(5, 384), weight = rig.input(1, 64), grad = rig.input(5, 192);
    View x = joint;
    x.cols = 192;
    const Array out = rig.output(5, 192), grad_x = rig.output(5, 192), inverse_rms = rig.output(5, 3, DType::f32);
    rig->layer_norm({.x = x, .weight = weight, .out = out, .inverse_rms = inverse_rms}, {kEpsilon});
    rig->layer_norm_backward({.grad_out = grad, .x = x, .weight = weight, .inverse_rms = inverse_rms, .grad_x = grad_x},
                             {});
    const reference::Norm expected = reference::rms_norm(reference::block(joint.initial(), 0, 0, 5, 192),
                                                         weight.initial(), grad.initial(), kEpsilon);
    EXPECT_TRUE(is_near(out, expected.out));
    EXPECT_TRUE(is_near(grad_x, expected.grad_x));
  });
}

TEST_P(NormKernel, AddsAnOffsetToItsWeightsWithoutRoundingThem) {
  for_each_rig(launch_options(), [](Rig& rig) {
    for (const int64_t width : {37, 64}) {
      const Array x = rig.input(5, width), weight = rig.input(1, width), grad = rig.input(5, width);
      const Array out = rig.output(5, width), grad_x = rig.output(5, width), inverse_rms = rig.output(5, 1, DType::f32);
      rig->layer_norm({.x = x, .weight = weight, .out = out, .inverse_rms = inverse_rms}, {kEpsilon, 1});
      rig->layer_norm_backward(
          {.grad_out = grad, .x = x, .weight = weight, .inverse_rms = inverse_rms, .grad_x = grad_x}, {kEpsilon, 1});
      const reference::Norm expected =
          reference::rms_norm(x.initial(), weight.initial() + Matrix(1, width, 1), grad.initial(), kEpsilon);
      EXPECT_TRUE(is_near(out, expected.out));
      EXPECT_TRUE(is_near(grad_x, expected.grad_x));
    }
  });
}

TEST_P(NormKernel, GivesEitherGradientOrBoth) {
  for_each_rig(launch_options(), [](Rig& rig) {
    for (const auto [rows, runs, width] : kNormShapes) {
      const Array x = rig.input(rows, runs * width), weight = rig.input(1, width), grad = rig.input(rows, runs * width);
      const reference::Norm expected = reference::rms_norm(x.initial(), weight.initial(), grad.initial(), kEpsilon);
      const Array inverse_rms = rig.array(expected.inverse_rms, DType::f32);
      const auto backward = [&](View grad_x, View grad_weight) {
        rig->layer_norm_backward({.grad_out = grad,
                                  .x = x,
                                  .weight = weight,
                                  .inverse_rms = inverse_rms,
                                  .grad_x = grad_x,
                                  .grad_weight = grad_weight},
                                 {});
      };
      const double tolerance = width == 1 ? 1e-4 : 2e-6;  // All but epsilon's share of grad_x cancels.
      rig.expect_writes_and_adds(expected.grad_x, rig.dtype, [&](View out) { backward(out, {}); }, tolerance);
      rig.expect_writes_and_adds(expected.grad_weight, rig.dtype, [&](View out) { backward({}, out); });
      const Array grad_x = rig.output(rows, runs * width), grad_weight = rig.output(1, width, DType::f32);
      backward(grad_x, grad_weight);
      EXPECT_TRUE(is_near(grad_x, expected.grad_x, tolerance));
      EXPECT_TRUE(is_near(grad_weight, expected.grad_weight));
    }
  });
}

TEST_P(RopeKernel, RotatesByPositionInEitherDirectionAndInPlace) {
  for_each_rig(launch_options(), [](Rig& rig) {
    for (const auto [rows, heads, dim] :
         {std::array{0, 2, 4}, {3, 0, 4}, {9, 3, 2}, {20, 2, 38}, {70, 2, 256}, {15, 16, 64}, {5, 9, 128}, {3, 5, 8}}) {
      const Array table = rig.array(reference::rope_table(13, dim), DType::f32);
      const Array x = rig.input(rows, heads * dim), out = rig.output(rows, heads * dim);
      rig->rope({.x = x, .table = table, .out = out}, {});
      EXPECT_TRUE(is_near(out, reference::rope(x.initial(), table.initial(), {})));
      const RopeOptions options{.first_token = 31, .inverse = true};
      rig->rope({.x = x, .table = table, .out = x}, options);
      EXPECT_TRUE(is_near(x, reference::rope(x.initial(), table.initial(), options)));
    }
  });
}

TEST_P(RopeKernel, RotatesByGivenPositionsAndNeverReadsPastItsTable) {
  for_each_rig(launch_options(), [](Rig& rig) {
    const Array table = rig.array(reference::rope_table(13, 16), DType::f32);
    const Array x = rig.input(21, 48), out = rig.output(21, 48);
    Matrix positions(21, 1);
    for (int row = 0; row < 21; ++row) positions(row, 0) = row * 5 % 13;
    const auto rotate = [&] {
      rig->rope({.x = x, .table = table, .positions = rig.array(positions, DType::i32), .out = out},
                {.first_token = 4});
    };
    rotate();
    EXPECT_TRUE(is_near(out, reference::rope(x.initial(), table.initial(), {}, positions)));
    for (const int outside : {-1, 13}) {
      positions(20, 0) = outside;
      if (rig.device().kind() == DeviceKind::cpu) {
        EXPECT_TRUE(fails_with({"position " + std::to_string(outside), "sequence of 13"}, rotate));
      } else {
        rotate();
        EXPECT_TRUE(std::isnan(out.read()(20, 0)));
      }
    }
  });
}

Array make_ids(Rig& rig, int64_t rows, int64_t vocabulary, bool ignore_some = false) {
  Matrix ids(rows, 1);
  for (int64_t row = 0; row < rows; ++row) {
    ids(row, 0) = ignore_some && row % 4 == 2 ? -100 : double((vocabulary - 1 + row * row * 7919) % vocabulary);
  }
  return rig.array(ids, DType::i32);
}

TEST_P(EmbeddingKernel, LooksUpAndSumsTheRowsOfItsShard) {
  for_each_rig(launch_options(), [](Rig& rig) {
    constexpr int64_t kVocabulary = 70;
    for (const auto [tokens, first, held, cols] : {std::array{0, 0, 70, 5},
                                                   {9, 70, 0, 5},
                                                   {150, 0, 70, 8},
                                                   {60, 20, 31, 37},
                                                   {20, 3, 67, 530},
                                                   {20, 0, 70, 576}}) {
      const VocabularyShard shard{first, kVocabulary};
      const Array ids = make_ids(rig, tokens, kVocabulary), table = rig.input(held, cols);
      const Array out = rig.output(tokens, cols), grad = rig.input(tokens, cols);
      const Matrix chosen = reference::one_hot(ids.initial(), first, held);
      rig->embedding({.ids = ids, .table = table, .out = out}, shard);
      EXPECT_TRUE(is_near(out, reference::product(chosen, table.initial(), {}), 0));
      rig.expect_writes_and_adds(
          reference::product(chosen, grad.initial(), {.transpose_a = true}), DType::f32, [&](View grad_table) {
            rig->embedding_backward({.grad_out = grad, .ids = ids, .grad_table = grad_table}, shard);
          });
    }
  });
}

TEST_P(EmbeddingKernel, SkipsPaddingAndSumsAFrequentId) {
  for_each_rig(launch_options(), [](Rig& rig) {
    // Ids this large are not all floats, and the padding's gradient is NaN, so only skipping the right tokens passes.
    constexpr int64_t kFirst = 1 << 24, kTokens = 101, kCols = 24;
    Matrix ids(kTokens, 1), grads = rig.random(kTokens, kCols), counted = grads;
    for (int64_t row = 0; row < kTokens; ++row) {
      ids(row, 0) = static_cast<double>(kFirst + row * row % 5);
      if (ids(row, 0) != kFirst + 1) continue;
      std::fill_n(&grads(row, 0), kCols, NAN);
      std::fill_n(&counted(row, 0), kCols, 0);
    }
    const Array tokens = rig.array(ids, DType::i32), grad = rig.array(grads, rig.dtype);
    const Matrix expected = reference::product(reference::one_hot(ids, kFirst, 5),
                                               rig.array(counted, rig.dtype).initial(), {.transpose_a = true});
    rig.expect_writes_and_adds(expected, DType::f32, [&](View grad_table) {
      rig->embedding_backward({.grad_out = grad, .ids = tokens, .grad_table = grad_table},
                              {.first = kFirst, .size = kFirst + 5, .padding_id = kFirst + 1});
    });
  });
}

/// An Error on the CPU, and NaN in `result` on CUDA.
void expect_refusal(const Rig& rig, const std::string& id, const Array& result, const std::function<void()>& kernel) {
  if (rig.device().kind() == DeviceKind::cpu) {
    EXPECT_TRUE(fails_with({id, "vocabulary of 10"}, kernel));
  } else {
    kernel();
    EXPECT_TRUE(std::isnan(result.read()(0, 0)));
  }
}

TEST_P(EmbeddingKernel, RefusesAnIdOutsideTheVocabulary) {
  for_each_rig(launch_options(), [](Rig& rig) {
    for (const int id : {12, -1}) {
      const Array ids = rig.array(Matrix(1, 1, id), DType::i32), table = rig.input(5, 4), out = rig.input(1, 4);
      expect_refusal(rig, std::to_string(id), out,
                     [&] { rig->embedding({.ids = ids, .table = table, .out = out}, {0, 10}); });
    }
  });
}

/// Checks the loss and its gradient with the vocabulary cut at `cuts`, which begin with 0 and end with its size. With
/// no cuts, the kernel gets no statistics.
void expect_loss(Rig& rig, const Matrix& values, const Array& targets, std::vector<int64_t> cuts = {}) {
  const bool one_pass = cuts.empty();
  if (one_pass) cuts = {0, values.cols};
  const int64_t rows = values.rows;
  const int64_t shards = std::ssize(cuts) - 1;
  const Matrix whole = rig.array(values, rig.dtype).initial();
  const reference::Loss expected = reference::cross_entropy(whole, targets.initial(), 0.5);
  const auto part = [&](const Matrix& x, int64_t i) {
    return reference::block(x, 0, cuts[i], rows, cuts[i + 1] - cuts[i]);
  };

  const Array statistics = rig.output(shards * rows, 3, DType::f32);
  std::vector<Array> logits;
  for (int64_t i = 0; i < shards; ++i) {
    logits.push_back(rig.array(part(whole, i), rig.dtype));
    if (one_pass) break;
    const View all = statistics;
    rig->logit_statistics(
        {.logits = logits[i], .targets = targets, .statistics = {all.row<float>(i * rows), rows, 3, all.stride}},
        {cuts[i], values.cols});
  }
  for (int64_t i = 0; i < shards; ++i) {
    // The gradient is first left out, then written apart, then written over the logits.
    const Array apart = rig.output(rows, cuts[i + 1] - cuts[i]);
    for (const View grad_logits : {View{}, apart.view(), logits[i].view()}) {
      const Array losses = rig.output(rows, 1, DType::f32);
      rig->cross_entropy({.logits = logits[i],
                          .targets = targets,
                          .statistics = one_pass ? View{} : statistics.view(),
                          .grad_loss = rig.scalar(0.5),
                          .losses = losses,
                          .grad_logits = grad_logits},
                         {cuts[i], values.cols});
      EXPECT_TRUE(is_near(losses, expected.losses));
    }
    EXPECT_TRUE(is_near(apart, part(expected.grad_logits, i), 1e-5));
    EXPECT_EQ(logits[i].read().values, apart.read().values);
  }
}

TEST_P(LossKernel, MatchesTheWholeSoftmaxHoweverTheVocabularyIsCut) {
  for_each_rig(launch_options(), [](Rig& rig) {
    expect_loss(rig, Matrix(0, 9), make_ids(rig, 0, 9), {0, 9});
    expect_loss(rig, rig.random(23, 37, 5), make_ids(rig, 23, 37, true), {0, 37});
    expect_loss(rig, rig.random(23, 37, 5), make_ids(rig, 23, 37, true), {0, 0, 16, 17, 37, 37});
    expect_loss(rig, rig.random(7, 5000, 5), make_ids(rig, 7, 5000, true), {0, 5000});
    expect_loss(rig, rig.random(3, 32000, 5), make_ids(rig, 3, 32000, true), {0, 16000, 32000});
  });
}

TEST_P(LossKernel, FindsItsOwnStatisticsForAWholeVocabulary) {
  for_each_rig(launch_options(), [](Rig& rig) {
    for (const auto [rows, size] : {std::array{0, 9}, {3, 1}, {23, 37}, {70, 256}, {7, 5000}, {3, 50257}}) {
      expect_loss(rig, rig.random(rows, size, 5), make_ids(rig, rows, size, true));
    }
    // Only the start of such a row fits a GPU's shared memory. One target lies there, and the other at the end.
    expect_loss(rig, rig.random(2, 151936, 5), make_ids(rig, 2, 151936));
  });
}

TEST_P(LossKernel, PacksTheLabelledTargetsInOrder) {
  for_each_rig(launch_options(), [](Rig& rig) {
    for (const int64_t rows : {0, 1, 33, 700}) {
      const Array targets = make_ids(rig, rows, 9, true), count = rig.array(Matrix(1, 1, -1), DType::i32);
      const auto column = [&] { return rig.array(Matrix(rows, 1, -1), DType::i32); };
      const Array packed = column(), sources = column(), places = column();
      rig->pack_targets({.targets = targets, .packed = packed, .sources = sources, .places = places, .count = count});

      std::vector<double> expected = targets.initial().values;
      std::vector<double> from(rows, static_cast<double>(rows)), to = from;
      int labelled = 0;
      for (int row = 0; row < rows; ++row) {
        if (expected[row] < 0) continue;
        from[labelled] = row;
        to[row] = labelled++;
      }
      std::stable_partition(expected.begin(), expected.end(), [](double target) { return target >= 0; });
      EXPECT_EQ(count.read()(0, 0), labelled);
      EXPECT_EQ(packed.read().values, expected);
      EXPECT_EQ(sources.read().values, from);
      EXPECT_EQ(places.read().values, to);
    }
  });
}

TEST_P(LossKernel, TakesHugeLogitsAndOnesThatAreMaskedOut) {
  for_each_rig(launch_options(), [](Rig& rig) {
    Matrix logits = rig.random(6, 40, 20) + Matrix(1, 1, 1000);
    for (int64_t col = 0; col < 20; ++col) logits(0, col) = -INFINITY;
    expect_loss(rig, logits, make_ids(rig, 6, 40), {0, 18, 40});
    expect_loss(rig, logits, make_ids(rig, 6, 40));
  });
}

TEST_P(LossKernel, RefusesATargetPastTheVocabulary) {
  for_each_rig(launch_options(), [](Rig& rig) {
    const Array logits = rig.input(1, 10), targets = rig.array(Matrix(1, 1, 12), DType::i32);
    const Array statistics = rig.output(1, 3, DType::f32), loss = rig.scalar(0);
    expect_refusal(rig, "12", loss, [&] {
      rig->logit_statistics({.logits = logits, .targets = targets, .statistics = statistics}, {0, 10});
      rig->cross_entropy(
          {.logits = logits, .targets = targets, .statistics = statistics, .grad_loss = rig.scalar(1), .losses = loss},
          {0, 10});
    });
    const Array alone = rig.scalar(0);
    expect_refusal(rig, "12", alone,
                   [&] { rig->cross_entropy({.logits = logits, .targets = targets, .losses = alone}, {0, 10}); });
  });
}

}  // namespace
}  // namespace weft::testing
