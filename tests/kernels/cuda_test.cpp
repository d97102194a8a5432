// What only the CUDA kernels have: libraries to hand work to, graphs, and sizes at which they cut their work.

#include "tests/kernels/rig.h"
#include "tests/support/errors.h"
#include "tests/support/fallbacks.h"

namespace weft::testing {
namespace {

using CudaKernel = DeviceTest;
INSTANTIATE_TEST_SUITE_P(, CudaKernel, ::testing::Values(kBackends[1], kBackends[2]),
                         ::testing::PrintToStringParamName());

void with_bf16(const LaunchOptions& options, const std::function<void(Rig&)>& body) {
  launch({{"x", 1}}, options, [&](const DeviceMesh& mesh) {
    Rig rig(mesh.device(), options.kernels, DType::bf16, false);
    body(rig);
  });
}

View columns_of(View view, int64_t first, int64_t count) {
  return {view.row<BFloat16>(0) + first, view.rows, count, view.stride, view.dtype};
}

/// q, k and v are columns of one matrix, and so are their gradients.
void expect_attention_in_a_joint_projection(Rig& rig, const AttentionOptions& options, int64_t heads, int64_t kv_heads,
                                            bool rope) {
  const int64_t tokens = 2 * options.seq, wide = heads * options.head_dim, narrow = kv_heads * options.head_dim;
  const Array qkv = rig.input(tokens, wide + 2 * narrow), grads = rig.output(tokens, wide + 2 * narrow);
  const Array out = rig.output(tokens, wide), grad_out = rig.input(tokens, wide);
  const Array statistics = rig.output(tokens, heads, DType::f32);
  const Array table = rope ? rig.array(reference::rope_table(options.seq, options.head_dim), DType::f32) : Array();
  const View q = columns_of(qkv, 0, wide), k = columns_of(qkv, wide, narrow),
             v = columns_of(qkv, wide + narrow, narrow);
  rig->attention({.q = q, .k = k, .v = v, .rope_table = table, .out = out, .log_sum_exp = statistics}, options);
  rig->attention_backward({.grad_out = grad_out,
                           .q = q,
                           .k = k,
                           .v = v,
                           .rope_table = table,
                           .out = out,
                           .log_sum_exp = statistics,
                           .grad_q = columns_of(grads, 0, wide),
                           .grad_k = columns_of(grads, wide, narrow),
                           .grad_v = columns_of(grads, wide + narrow, narrow)},
                          options);

  const auto part = [&](int64_t first, int64_t count) {
    return reference::block(qkv.initial(), 0, first, tokens, count);
  };
  const auto expected = reference::attention(part(0, wide), part(wide, narrow), part(wide + narrow, narrow),
                                             table.initial(), grad_out.initial(), options);
  Matrix joint(tokens, 0);
  for (int64_t row = 0; row < tokens; ++row) {
    for (const Matrix* grad : {&expected.grad_q, &expected.grad_k, &expected.grad_v}) {
      const auto first = grad->values.begin() + row * grad->cols;
      joint.values.insert(joint.values.end(), first, first + grad->cols);
    }
  }
  joint.cols = wide + 2 * narrow;
  EXPECT_TRUE(is_near(out, expected.out, 0x1p-8));
  EXPECT_TRUE(is_near(grads, joint, 0x1p-8));
  EXPECT_EQ(qkv.read().values, qkv.initial().values);
}

TEST_P(CudaKernel, AttendsInsideAJointProjectionToSomeOfItsHeads) {
  with_bf16(launch_options(), [](Rig& rig) {
    expect_attention_in_a_joint_projection(rig, {.seq = 72, .head_dim = 32, .group = 4, .first_head = 6}, 2, 3, false);
  });
}

TEST_P(CudaKernel, RotatesGroupsOfHeadsInsideAJointProjectionWithoutChangingIt) {
  const auto attend = [](Rig& rig) {
    expect_attention_in_a_joint_projection(rig, {.seq = 40, .head_dim = 16, .group = 3}, 6, 2, true);
  };
  EXPECT_THAT(fallbacks_of([&] { with_bf16(launch_options(), attend); }), ::testing::IsEmpty());
}

TEST_P(CudaKernel, AGraphKeepsTheScratchMemoryThatLaterCallsOutgrow) {
  with_bf16(launch_options(), [](Rig& rig) {
    const Array small = rig.input(70, 8), large = rig.input(700, 8), out = rig.output(1, 8, DType::f32);
    const auto replay = rig.device().make_replay([&] { rig->sum({.in = small, .out = out}, {}); });
    replay();
    replay();
    rig->sum({.in = large, .out = out}, {});
    replay();
    EXPECT_TRUE(is_near(out, reference::sum(small.initial(), 1, 8, {})));
  });
}

TEST_P(CudaKernel, SumsTheEmbeddingGradientOverSeveralLaunches) {
  with_bf16(launch_options(), [](Rig& rig) {
    Matrix ids(2100, 1);
    for (int64_t row = 0; row < ids.rows; ++row) ids(row, 0) = static_cast<double>(row * row % 11);
    const Array tokens = rig.array(ids, DType::i32), grad = rig.input(ids.rows, 8);
    const Matrix expected = reference::product(reference::one_hot(ids, 2, 6), grad.initial(), {.transpose_a = true});
    rig.expect_writes_and_adds(expected, DType::f32, [&](View table) {
      rig->embedding_backward({.grad_out = grad, .ids = tokens, .grad_table = table}, {.first = 2, .size = 11});
    });
  });
}

TEST_P(CudaKernel, NormalisesMoreRowsThanItHasTeams) {
  with_bf16(launch_options(), [](Rig& rig) {
    const int64_t rows = 1603, cols = 1032;
    const Array x = rig.input(rows, cols), weight = rig.input(1, cols), grad_out = rig.input(rows, cols);
    const reference::Norm expected = reference::rms_norm(x.initial(), weight.initial(), grad_out.initial(), 1e-5);
    const Array inverse = rig.array(expected.inverse_rms, DType::f32);
    const Array grad_x = rig.output(rows, cols), grad_weight = rig.output(1, cols, DType::f32);
    rig->layer_norm_backward({.grad_out = grad_out,
                              .x = x,
                              .weight = weight,
                              .inverse_rms = inverse,
                              .grad_x = grad_x,
                              .grad_weight = grad_weight},
                             {});
    EXPECT_TRUE(is_near(grad_x, expected.grad_x));
    EXPECT_TRUE(is_near(grad_weight, expected.grad_weight));
  });
}

TEST_P(CudaKernel, RefusesToNormaliseMoreRowsThanItCanCount) {
  with_bf16(launch_options(), [](Rig& rig) {
    const Array weight = rig.input(1, 8);
    const View x{weight.view().data, int64_t{1} << 31, 8, 0, DType::bf16};
    EXPECT_TRUE(fails_with({"1073741824 rows", "2147483648"},
                           [&] { rig->layer_norm({.x = x, .weight = weight, .out = x}, {}); }));
  });
}

TEST_P(CudaKernel, ReachesRowsMoreThanTwoBillionElementsApart) {
  with_bf16(launch_options(), [](Rig& rig) {
    constexpr int64_t kRows = 130, kCols = 32, kStride = int64_t{1} << 24;
    constexpr size_t kBytes = kRows * kStride * sizeof(BFloat16);
    if (rig.device().free_bytes() < 4 * kBytes) GTEST_SKIP() << "too little memory";
    const auto memory = rig.device().allocate(kBytes);
    const View far{memory.get(), kRows, kCols, kStride, DType::bf16};
    const Array x = rig.input(kRows, kCols), gram = rig.output(kCols, kCols, DType::f32);
    rig->map(formulas::Identity{}, std::array{x.view(), far});
    rig->gemm({.a = far, .b = far, .out = gram}, {.transpose_a = true});
    EXPECT_TRUE(is_near(gram, reference::product(x.initial(), x.initial(), {.transpose_a = true}), 4e-6));

    const AttentionOptions options{.seq = kRows, .head_dim = kCols};
    const Array out = rig.output(kRows, kCols), statistics = rig.output(kRows, 1, DType::f32);
    rig->attention({.q = far, .k = far, .v = far, .out = out, .log_sum_exp = statistics}, options);
    const Matrix& values = x.initial();
    EXPECT_TRUE(is_near(out, reference::attention(values, values, values, {}, values, options).out, 0x1p-8));
  });
}

TEST_P(CudaKernel, RefusesAHeadThatIsTooLarge) {
  with_bf16(launch_options(), [](Rig& rig) {
    const Array x = rig.input(2, 264), out = rig.output(2, 264), statistics = rig.output(2, 1, DType::f32);
    EXPECT_TRUE(fails_with({"256", "264"}, [&] {
      rig->attention({.q = x, .k = x, .v = x, .out = out, .log_sum_exp = statistics}, {2, 264});
    }));
  });
}

}  // namespace
}  // namespace weft::testing
