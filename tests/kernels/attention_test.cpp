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
};

/// A case's operands, and its results once `run` has been called.
struct AttentionCall {
  AttentionCall(Rig& rig, const AttentionCase& c) : rig(rig), options(c.options) {
    const int64_t tokens = c.sequences * options.seq;
    const int64_t cols = c.heads * options.head_dim;
    const int64_t kv_cols = c.kv_heads * options.head_dim;
    q = rig.input(tokens, cols, c.scale);
    k = rig.input(tokens, kv_cols, c.scale);
    v = rig.input(tokens, kv_cols);
    grad_out = rig.input(tokens, cols);
    if (c.rope) table = rig.array(reference::rope_table(options.seq, options.head_dim), DType::f32);
    log_sum_exp = rig.contiguous(Matrix(tokens, c.heads, NAN), DType::f32);
    for (const int64_t width : {cols, cols, kv_cols, kv_cols}) results.push_back(rig.output(tokens, width));
  }

  void run() const {
    rig->attention({.q = q, .k = k, .v = v, .rope_table = table, .out = results[0], .log_sum_exp = log_sum_exp},
                   options);
    rig->attention_backward({.grad_out = grad_out,
                             .q = q,
                             .k = k,
                             .v = v,
                             .rope_table = table,
                             .out = results[0],
                             .log_sum_exp = log_sum_exp,
                             .grad_q = results[1],
                             .grad_k = results[2],
                             .grad_v = results[3]},
                            options);
  }

  reference::Attention expected() const {
    return reference::attention(q.initial(), k.initial(), v.initial(), table.initial(), grad_out.initial(), options);
  }

  Rig& rig;
  AttentionOptions options;
  Array q, k, v, grad_out, table, log_sum_exp;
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
    const auto run = [&] {
      call.run();
      std::vector<std::vector<double>> values(call.results.size());
      for (size_t i = 0; i < values.size(); ++i) values[i] = call.results[i].read().values;
      return std::pair(values, rig.device().allocated_bytes());
    };
    const auto first = run();
    EXPECT_TRUE(run() == first);
  });
}

}  // namespace
}  // namespace weft::testing
