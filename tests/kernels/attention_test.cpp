#include <fmt/format.h>

#include "tests/kernels/rig.h"

namespace weft::testing {
namespace {

WEFT_DEVICE_SUITE(AttentionKernel);

struct AttentionCase {
  AttentionOptions options;
  int64_t sequences = 1;
  int64_t heads = 1;
  int64_t kv_heads = 1;
  bool rope = false;
  double scale = 2;  ///< Of q and k. Scores of a few units make the softmax far from uniform.
  reference::Masks masks;
};

/// A matrix of value(sequence, query).
Matrix for_each_query(int64_t sequences, int64_t seq, const std::function<int64_t(int64_t, int64_t)>& value) {
  Matrix result(sequences, seq);
  for (int64_t i = 0; i < sequences * seq; ++i) result.values[i] = static_cast<double>(value(i / seq, i % seq));
  return result;
}

Matrix column(const std::vector<double>& values) {
  Matrix result(std::ssize(values), 1);
  result.values = values;
  return result;
}

/// The positions of documents that follow each other. A negative length stands for that much padding.
Matrix documents(std::initializer_list<int> lengths) {
  std::vector<double> positions;
  for (const int length : lengths) {
    for (int i = 0; i < std::abs(length); ++i) positions.push_back(length < 0 ? 0 : i);
  }
  return column(positions);
}

/// A case's operands, and its results once `run` has been called.
struct AttentionCall {
  AttentionCall(Rig& rig, const AttentionCase& c) : rig(rig), options(c.options) {
    const int64_t tokens = c.sequences * options.seq, keys = c.sequences * options.keys();
    const int64_t cols = c.heads * options.head_dim;
    const int64_t kv_cols = c.kv_heads * options.head_dim;
    q = rig.input(tokens, cols, c.scale);
    k = rig.input(keys, kv_cols, c.scale);
    v = rig.input(keys, kv_cols);
    grad_out = rig.input(tokens, cols);
    if (c.rope) table = rig.array(reference::rope_table(options.seq, options.head_dim), DType::f32);
    log_sum_exp = rig.contiguous(Matrix(tokens, c.heads, NAN), DType::f32);
    results = {rig.output(tokens, cols), rig.output(tokens, cols), rig.output(keys, kv_cols),
               rig.output(keys, kv_cols)};
    const auto indices = [&](const Matrix& values) {
      return values.rows > 0 ? rig.array(values, DType::i32) : Array();
    };
    first_key = indices(c.masks.first_key);
    end_key = indices(c.masks.end_key);
    positions = indices(c.masks.positions);
  }

  void run() const {
    rig->attention({.q = q,
                    .k = k,
                    .v = v,
                    .rope_table = table,
                    .first_key = first_key,
                    .end_key = end_key,
                    .positions = positions,
                    .out = results[0],
                    .log_sum_exp = log_sum_exp},
                   options);
    rig->attention_backward({.grad_out = grad_out,
                             .q = q,
                             .k = k,
                             .v = v,
                             .rope_table = table,
                             .first_key = first_key,
                             .end_key = end_key,
                             .positions = positions,
                             .out = results[0],
                             .log_sum_exp = log_sum_exp,
                             .grad_q = results[1],
                             .grad_k = results[2],
                             .grad_v = results[3]},
                            options);
  }

  reference::Attention expected() const {
    return reference::attention(q.initial(), k.initial(), v.initial(), table.initial(), grad_out.initial(), options,
                                {first_key.initial(), end_key.initial(), positions.initial()});
  }

  std::vector<std::vector<double>> run_and_read() const {
    run();
    std::vector<std::vector<double>> values(results.size());
    for (size_t i = 0; i < values.size(); ++i) values[i] = results[i].read().values;
    return values;
  }

  Rig& rig;
  AttentionOptions options;
  Array q, k, v, grad_out, table, first_key, end_key, positions, log_sum_exp;
  std::vector<Array> results;  ///< out, grad_q, grad_k and grad_v.
};

void expect_attention(const LaunchOptions& launch, std::initializer_list<AttentionCase> cases) {
  for_each_rig(launch, [&](Rig& rig) {
    for (const AttentionCase& c : cases) {
      SCOPED_TRACE(fmt::format("seq {}, head_dim {}, window {}", c.options.seq, c.options.head_dim, c.options.window));
      const AttentionCall call(rig, c);
      call.run();
      const reference::Attention expected = call.expected();
      // In bf16, grad_q comes through four roundings: of the rotated q and k, the output, and the scores' gradients.
      const double tolerance = rig.dtype == DType::f32 ? 5e-6 : 4 * 0x1p-8;
      EXPECT_TRUE(is_near(call.results[0], expected.out, tolerance));
      EXPECT_TRUE(is_near(call.results[1], expected.grad_q, tolerance));
      EXPECT_TRUE(is_near(call.results[2], expected.grad_k, tolerance));
      EXPECT_TRUE(is_near(call.results[3], expected.grad_v, tolerance));
      for (const double value : call.log_sum_exp.read().values) ASSERT_TRUE(std::isfinite(value));
    }
  });
}

TEST_P(AttentionKernel, IsCausalWithinEachSequence) {
  expect_attention(launch_options(), {{.options = {.seq = 7, .head_dim = 8}, .sequences = 3, .heads = 2, .kv_heads = 2},
                                      {.options = {.seq = 64, .head_dim = 32}, .sequences = 2},
                                      {.options = {.seq = 165, .head_dim = 16}}});
}

TEST_P(AttentionKernel, RotatesQueriesAndKeys) {
  expect_attention(launch_options(), {{.options = {.seq = 77, .head_dim = 64}, .sequences = 2, .rope = true}});
}

TEST_P(AttentionKernel, TakesSmallAndOddHeadSizes) {
  expect_attention(launch_options(), {{.options = {.seq = 35, .head_dim = 2}, .rope = true},
                                      {.options = {.seq = 35, .head_dim = 7, .group = 2}, .heads = 2},
                                      {.options = {.seq = 35, .head_dim = 22}, .rope = true},
                                      {.options = {.seq = 35, .head_dim = 48}}});
}

TEST_P(AttentionKernel, TakesLargeHeadSizes) {
  expect_attention(launch_options(), {{.options = {.seq = 19, .head_dim = 80}, .rope = true},
                                      {.options = {.seq = 67, .head_dim = 128}},
                                      {.options = {.seq = 34, .head_dim = 256}, .rope = true}});
}

TEST_P(AttentionKernel, SharesKeysAmongAGroupOfHeads) {
  expect_attention(launch_options(),
                   {{.options = {.seq = 40, .head_dim = 16, .group = 3}, .heads = 6, .kv_heads = 2, .rope = true}});
}

TEST_P(AttentionKernel, StartsInsideAGroupAndZeroesTheGradientsOfUnreadHeads) {
  const AttentionOptions options{.seq = 21, .head_dim = 8, .group = 3, .first_head = 8, .first_kv_head = 1};
  expect_attention(launch_options(), {{.options = options, .sequences = 2, .heads = 3, .kv_heads = 4, .rope = true}});
}

TEST_P(AttentionKernel, SeesOnlyItsWindow) {
  expect_attention(launch_options(), {{.options = {.seq = 150, .head_dim = 8, .window = 2}},
                                      {.options = {.seq = 150, .head_dim = 8, .window = 70}, .rope = true},
                                      {.options = {.seq = 20, .head_dim = 8, .window = 4096}}});
}

TEST_P(AttentionKernel, SeesEveryKeyWhenNotCausal) {
  expect_attention(launch_options(), {{.options = {.seq = 5, .head_dim = 8, .causal = false}, .sequences = 2},
                                      {.options = {.seq = 139, .head_dim = 16, .causal = false}, .rope = true}});
}

TEST_P(AttentionKernel, TakesAScaleWithAWindowOnTheWidestHeads) {
  expect_attention(launch_options(), {{.options = {.seq = 12, .head_dim = 8, .scale = 0.9F}},
                                      {.options = {.seq = 12, .head_dim = 8, .scale = 0.1F}},
                                      {.options = {.seq = 41, .head_dim = 256, .group = 2, .window = 9, .scale = 0.08F},
                                       .heads = 2,
                                       .rope = true,
                                       .masks = {.positions = documents({19, 20, -2})}}});
}

TEST_P(AttentionKernel, TakesMoreOrFewerKeysThanQueries) {
  expect_attention(
      launch_options(),
      {{.options = {.seq = 9, .head_dim = 8, .group = 2, .causal = false, .key_seq = 75}, .sequences = 2, .heads = 2},
       {.options = {.seq = 70, .head_dim = 8, .causal = false, .key_seq = 3}, .sequences = 2}});
}

TEST_P(AttentionKernel, LinesUpTheLastCausalQueryWithTheLastKey) {
  expect_attention(launch_options(), {{.options = {.seq = 21, .head_dim = 8, .key_seq = 90}, .sequences = 2},
                                      {.options = {.seq = 21, .head_dim = 8, .window = 25, .key_seq = 130}},
                                      {.options = {.seq = 100, .head_dim = 8, .key_seq = 19}}});
}

TEST_P(AttentionKernel, KeepsPackedDocumentsApart) {
  const reference::Masks rows{.positions = documents({3, 70, 1, 17, 33, -26, /* The second row. */ 64, 5, 81})};
  expect_attention(
      launch_options(),
      {{.options = {.seq = 150, .head_dim = 8, .group = 2}, .sequences = 2, .heads = 2, .rope = true, .masks = rows},
       {.options = {.seq = 150, .head_dim = 8, .causal = false}, .sequences = 2, .rope = true, .masks = rows},
       {.options = {.seq = 300, .head_dim = 6, .window = 20}, .masks = rows}});
}

TEST_P(AttentionKernel, TakesOneRangeForEachSample) {
  expect_attention(launch_options(), {{.options = {.seq = 75, .head_dim = 8, .causal = false},
                                       .sequences = 4,
                                       .masks = {.end_key = column({67, 0, 1, 900})}},
                                      {.options = {.seq = 75, .head_dim = 8},
                                       .sequences = 3,
                                       .rope = true,
                                       .masks = {.first_key = column({69, -4, 18})}},
                                      {.options = {.seq = 5, .head_dim = 8, .causal = false, .key_seq = 150},
                                       .sequences = 2,
                                       .masks = {.first_key = column({83, 9}), .end_key = column({141, 2})}}});
}

TEST_P(AttentionKernel, TakesRangesInAnyOrderAndClipsThem) {
  const auto start = [](int64_t sequence, int64_t query) { return (query * 67 + sequence * 31) % 230 - 20; };
  const auto end = [&](int64_t sequence, int64_t query) { return start(sequence, query) + query * 7 % 45 - 5; };
  const reference::Masks scattered{for_each_query(2, 83, start), for_each_query(2, 83, end)};
  // Neighbours see keys at opposite ends, with whole blocks between them that nobody sees.
  const auto far_start = [](int64_t /*sequence*/, int64_t query) { return query % 2 == 0 ? INT32_MIN : 197; };
  const auto far_end = [](int64_t /*sequence*/, int64_t query) { return query % 2 == 0 ? 3 : INT32_MAX; };
  expect_attention(
      launch_options(),
      {{.options = {.seq = 83, .head_dim = 8, .causal = false, .key_seq = 190}, .sequences = 2, .masks = scattered},
       {.options = {.seq = 83, .head_dim = 8, .window = 50},
        .sequences = 2,
        .masks = {scattered.first_key, scattered.end_key, documents({20, 63, 83})}},
       {.options = {.seq = 20, .head_dim = 8, .causal = false, .key_seq = 201},
        .masks = {for_each_query(1, 20, far_start), for_each_query(1, 20, far_end)}}});
}

/// `matrix` with `value` in all of its rows from `begin` up to but not including `end`.
Matrix with_rows(Matrix matrix, int64_t begin, int64_t end, double value) {
  std::fill(matrix.values.begin() + begin * matrix.cols, matrix.values.begin() + end * matrix.cols, value);
  return matrix;
}

TEST_P(AttentionKernel, GivesTheSameBitsWhateverMaskedKeysHold) {
  for_each_rig(launch_options(), [](Rig& rig) {
    AttentionCall call(rig, {.options = {.seq = 45, .head_dim = 16, .causal = false},
                             .masks = {.first_key = column({3}), .end_key = column({26})}});
    const auto clean = call.run_and_read();
    // Products with these overflow.
    for (Array* x : {&call.k, &call.v})
      *x = rig.array(with_rows(with_rows(x->initial(), 0, 3, 3e38), 26, 45, -3e38), rig.dtype);
    EXPECT_TRUE(call.run_and_read() == clean);
  });
}

// A NaN spreads through any product that it takes part in, even with a weight of zero.
TEST_P(AttentionKernel, SkipsTheBlocksOfOtherDocuments) {
  for_each_rig(launch_options(), [](Rig& rig) {
    AttentionCall call(rig, {.options = {.seq = 192, .head_dim = 8, .causal = false},
                             .masks = {.positions = documents({64, 64, -64})}});
    const auto clean = call.run_and_read();
    for (Array* x : {&call.q, &call.k, &call.v, &call.grad_out})
      *x = rig.array(with_rows(x->initial(), 64, 128, NAN), rig.dtype);
    const auto spoilt = call.run_and_read();
    for (size_t result = 0; result < clean.size(); ++result) {
      for (size_t i = 0; i < clean[result].size(); ++i) {
        ASSERT_TRUE(i / 8 / 64 == 1 ? std::isnan(spoilt[result][i]) : spoilt[result][i] == clean[result][i])
            << result << ", " << i;
      }
    }
  });
}

TEST_P(AttentionKernel, TakesNoSequencesAndNoHeads) {
  const AttentionOptions options{.seq = 6, .head_dim = 8};
  expect_attention(launch_options(), {{.options = options, .sequences = 0},
                                      {.options = options, .heads = 0},
                                      {.options = options, .heads = 0, .kv_heads = 0}});
}

TEST_P(AttentionKernel, ReturnsTheValueOfALoneKey) {
  for_each_rig(launch_options(), [](Rig& rig) {
    const AttentionCall call(rig, {.options = {.seq = 1, .head_dim = 8}, .sequences = 3});
    call.run();
    EXPECT_TRUE(is_near(call.results[0], call.v.initial()));
    EXPECT_TRUE(is_near(call.results[3], call.grad_out.initial()));
  });
}

TEST_P(AttentionKernel, DoesNotOverflowOnScoresInTheHundreds) {
  for_each_rig(launch_options(), [](Rig& rig) {
    const AttentionCall call(rig, {.options = {.seq = 140, .head_dim = 8}, .scale = 20});
    call.run();
    const double tolerance = rig.dtype == DType::f32 ? 1e-4 : 1e-2;  // A float holds such a score to 3e-5.
    EXPECT_TRUE(is_near(call.results[0], call.expected().out, tolerance));
    EXPECT_TRUE(is_near(call.results[3], call.expected().grad_v, tolerance));
  });
}

TEST_P(AttentionKernel, RepeatsItsBitsWithoutAllocating) {
  for_each_rig(launch_options(), [](Rig& rig) {
    const AttentionCall call(rig, {.options = {.seq = 70, .head_dim = 10, .group = 2}, .heads = 2, .rope = true});
    const AttentionCall packed(rig, {.options = call.options, .heads = 2, .masks = {.positions = documents({30, 40})}});
    const auto run = [&] {
      const std::array values{call.run_and_read(), packed.run_and_read()};
      return std::pair(values, rig.device().allocated_bytes());
    };
    const auto first = run();
    EXPECT_TRUE(run() == first);
  });
}

}  // namespace
}  // namespace weft::testing
