// How the CUDA back end checks and chooses its kernels. See tests/parallel/fallback_test.cpp for whole jobs.

#include "tests/kernels/rig.h"
#include "tests/support/errors.h"
#include "tests/support/fallbacks.h"
#include "weft/kernels/cuda/cudnn_attention.h"
#include "weft/kernels/cuda/selector.h"

namespace weft::testing {

using namespace detail;

namespace {

using cuda::Source;
using ::testing::ElementsAre;
using ::testing::IsEmpty;

class CudaSelfCheck : public ::testing::Test {
 protected:
  void SetUp() override {
    if (gpu_count() == 0) GTEST_SKIP() << "no GPU";
    device = make_cuda_device(0);
  }

  /// Makes each kind of call that a linear layer has, and checks the first.
  static void run_linear_layer(Rig& rig, int64_t tokens, int64_t in, int64_t out) {
    const Array x = rig.input(tokens, in), weight = rig.input(out, in), bias = rig.input(1, out);
    const Array y = rig.output(tokens, out), gate_up = rig.output(tokens, 2 * out), other = rig.input(tokens, out);
    const Array grad_weight = rig.array(Matrix(out, in), DType::f32);
    rig->gemm({.a = other, .b = x, .out = grad_weight.accumulating()}, {.transpose_a = true});
    EXPECT_TRUE(is_near(grad_weight, reference::product(other.initial(), x.initial(), {.transpose_a = true}), 4e-6));
    rig->linear_add({.x = x, .weight = weight, .bias = bias, .residual = other, .out = y});
    rig->linear_swiglu({.x = x, .weights = rig.input(2 * out, in), .gate_up = gate_up, .out = y});
    rig->linear_swiglu_backward({.grad_out = x,
                                 .weight = rig.input(in, out),
                                 .gate = other,
                                 .up = other,
                                 .grad_gate = y,
                                 .grad_up = rig.output(tokens, out)});
  }

  /// In both directions, on two sequences. It checks the results.
  static void run_attention(Rig& rig, const AttentionOptions& options, int64_t heads, int64_t kv_heads,
                            const reference::Masks& masks = {}) {
    const int64_t tokens = 2 * options.seq, wide = heads * options.head_dim, narrow = kv_heads * options.head_dim;
    const int64_t keys = 2 * options.keys();
    const Array q = rig.input(tokens, wide, 2), k = rig.input(keys, narrow, 2), v = rig.input(keys, narrow);
    const auto indices = [&](const Matrix& values) {
      return values.rows > 0 ? rig.array(values, DType::i32) : Array();
    };
    const Array first_key = indices(masks.first_key), end_key = indices(masks.end_key),
                positions = indices(masks.positions);
    const Array out = rig.output(tokens, wide), grad_out = rig.input(tokens, wide), grad_q = rig.output(tokens, wide);
    const Array statistics = rig.contiguous(Matrix(tokens, heads), DType::f32);
    rig->attention({.q = q,
                    .k = k,
                    .v = v,
                    .first_key = first_key,
                    .end_key = end_key,
                    .positions = positions,
                    .out = out,
                    .log_sum_exp = statistics},
                   options);
    rig->attention_backward({.grad_out = grad_out,
                             .q = q,
                             .k = k,
                             .v = v,
                             .first_key = first_key,
                             .end_key = end_key,
                             .positions = positions,
                             .out = out,
                             .log_sum_exp = statistics,
                             .grad_q = grad_q,
                             .grad_k = rig.output(keys, narrow),
                             .grad_v = rig.output(keys, narrow)},
                            options);
    const auto expected =
        reference::attention(q.initial(), k.initial(), v.initial(), {}, grad_out.initial(), options, masks);
    EXPECT_TRUE(is_near(out, expected.out, 4 * 0x1p-8));
    EXPECT_TRUE(is_near(grad_q, expected.grad_q, 4 * 0x1p-8));
  }

  std::vector<std::string> fallbacks(const KernelOptions& options, const std::function<void(Rig&)>& body) const {
    Rig rig(*device, options, DType::bf16, false);
    return fallbacks_of([&] { body(rig); });
  }

  std::shared_ptr<Device> device;
};

TEST_F(CudaSelfCheck, PassesEveryLinearKernel) {
  for (const LinearKernels linear : {LinearKernels::automatic, LinearKernels::custom}) {
    const auto layers = [](Rig& rig) {
      run_linear_layer(rig, 70, 72, 64);
      run_linear_layer(rig, 1, 8, 8);
    };
    EXPECT_THAT(fallbacks({.linear = linear}, layers), IsEmpty());
  }
}

TEST_F(CudaSelfCheck, PassesOurPortableGemmOnRaggedOperands) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    Rig rig(*device, {.linear = LinearKernels::custom}, dtype, true);
    EXPECT_THAT(fallbacks_of([&] { run_linear_layer(rig, 37, 301, 5); }), IsEmpty());
  }
}

TEST_F(CudaSelfCheck, PassesTheGroupedGemmAndLeavesItsOperandsAlone) {
  for (const auto& [dtype, groups] : {std::pair{DType::f32, 1}, {DType::bf16, 7}}) {
    Rig rig(*device, {}, dtype, dtype == DType::f32);
    const Array x = rig.array(Matrix(20, 8, 1), dtype), y = rig.output(20, 16);
    const Array weights = rig.array(Matrix(groups * 16, 8, 1), dtype);
    const Array grad_weights = rig.array(Matrix(groups * 16, 8), DType::f32);
    Matrix ends(1, groups + 1, 30);
    ends(0, 0) = 0;
    const Array offsets = rig.array(ends, DType::i32);
    rig->grouped_gemm({x, weights, offsets, y}, {.transpose_b = true, .first_row = 10});
    rig->grouped_gemm({y, weights, offsets, x.accumulating()}, {.first_row = 10});
    rig->grouped_gemm({y, y, offsets, rig.output(groups * 16, 16)}, {.transpose_a = true});
    rig->grouped_gemm({y, x, offsets, grad_weights.accumulating()}, {.transpose_a = true, .first_row = 30});
    EXPECT_TRUE(is_near(y, Matrix(20, 16, 8)));
    EXPECT_TRUE(is_near(x, Matrix(20, 8, 129)));
    EXPECT_TRUE(is_near(grad_weights, grad_weights.initial()));
  }
}

TEST_F(CudaSelfCheck, PassesEveryAttentionKernel) {
  for (const KernelOptions options : {KernelOptions{}, {.deterministic = true}, {.cudnn = false}}) {
    const auto shapes = [](Rig& rig) {
      run_attention(rig, {.seq = 40, .head_dim = 32, .group = 2}, 4, 2);
      run_attention(rig, {.seq = 2, .head_dim = 8, .group = 4, .first_head = 6}, 2, 3);
      run_attention(rig, {.seq = 70, .head_dim = 8, .window = 2}, 1, 1);
      run_attention(rig, {.seq = 20, .head_dim = 16, .causal = false, .scale = 1, .key_seq = 37}, 1, 1);
    };
    EXPECT_THAT(fallbacks(options, shapes), IsEmpty());
  }
}

TEST_F(CudaSelfCheck, PassesAttentionWithMasksWhichIsNoFallback) {
  const auto shapes = [](Rig& rig) {
    Matrix positions(150, 1);
    for (int token = 0; token < 150; ++token) positions(token, 0) = token % 25;
    run_attention(rig, {.seq = 75, .head_dim = 16, .group = 2}, 4, 2, {.positions = positions});
    run_attention(rig, {.seq = 75, .head_dim = 8, .causal = false}, 1, 1,
                  {Matrix(2, 75, 3), Matrix(2, 1, 60), positions});
    run_attention(rig, {.seq = 9, .head_dim = 8, .key_seq = 30}, 1, 1);
  };
  EXPECT_THAT(fallbacks({}, shapes), IsEmpty());
}

TEST_F(CudaSelfCheck, AShapeThatCudnnCannotTakeIsReportedOnce) {
  const auto twice = [](Rig& rig) {
    for (int i = 0; i < 2; ++i) run_attention(rig, {.seq = 9, .head_dim = 12}, 1, 1);
  };
  EXPECT_THAT(fallbacks({}, twice), ElementsAre(says("from cuDNN for attention(seq 9", "q bf16[18, 12]"),
                                                says("from cuDNN for attention_backward(seq 9")));
}

TEST_F(CudaSelfCheck, AttentionInF32IsNoFallback) {
  Rig rig(*device, {}, DType::f32, false);
  EXPECT_THAT(fallbacks_of([&] { run_attention(rig, {.seq = 9, .head_dim = 12}, 1, 1); }), IsEmpty());
}

/// A call that two sources can run. It notes which did, and gives one of them a great deal more to do.
class UnevenCall final : public cuda::Call {
 public:
  UnevenCall(Source slow, Source& ran) : slow_(slow), ran_(ran) {}

  std::string describe() const override { return "uneven"; }
  std::vector<Source> candidates(cuda::Queue /*queue*/, bool /*checked*/) const override {
    return {Source::cublas, Source::hopper};
  }
  std::string refusal(cuda::Queue /*queue*/, Source /*source*/) const override { return {}; }
  void launch(cuda::Queue queue, Source source, int* /*stalled*/) const override {
    ran_ = source;
    for (int i = 0; i < 8 && source == slow_; ++i) cuda::fill_uniform(queue, queue.scratch(64, 1024), 0, 1);
  }
  std::unique_ptr<Call> stage(cuda::Queue /*queue*/, cuda::Trial& /*trial*/) const override {
    return std::make_unique<UnevenCall>(slow_, ran_);
  }

 private:
  Source slow_;
  Source& ran_;
};

TEST_F(CudaSelfCheck, TheFasterKernelRunsAndTheFirstRankDecidesForAll) {
  cuda::Workspace workspace(*device);
  Source ran{};
  const auto choice = [&](cuda::Selector& selector, Source slow) {
    selector.run(cuda::Queue(workspace), UnevenCall(slow, ran));
    return ran;
  };
  cuda::Selector first(workspace, {}), second(workspace, {}), deterministic(workspace, {.deterministic = true});
  EXPECT_EQ(choice(first, Source::cublas), Source::hopper);
  EXPECT_EQ(choice(second, Source::hopper), Source::cublas);
  EXPECT_EQ(choice(deterministic, Source::cublas), Source::cublas);
  EXPECT_FALSE(second.adopt(std::vector{first.rehearse([] {}), second.rehearse([] {})}));
  EXPECT_EQ(choice(second, Source::hopper), Source::hopper);
}

/// Every source leaves its output unwritten.
class IdleCall final : public cuda::Call {
  std::string describe() const override { return "idle"; }
  std::vector<Source> candidates(cuda::Queue /*queue*/, bool /*checked*/) const override { return {}; }
  std::string refusal(cuda::Queue /*queue*/, Source /*source*/) const override { return {}; }
  void launch(cuda::Queue /*queue*/, Source /*source*/, int* /*stalled*/) const override {}
  std::unique_ptr<Call> stage(cuda::Queue /*queue*/, cuda::Trial& trial) const override {
    const View out = trial.allocate(2, 2);
    trial.randomize(out);
    trial.expect("out", out, out, trial.copy_as_f32(out), {1, 1});
    return std::make_unique<IdleCall>();
  }
};

TEST_F(CudaSelfCheck, AFaultInTheLastKernelLeftIsAnError) {
  cuda::Workspace workspace(*device);
  cuda::Selector selector(workspace, {});
  EXPECT_TRUE(fails_with({"portable", "idle", "unwritten", "--no-self-check"},
                         [&] { selector.run(cuda::Queue(workspace), IdleCall()); }));
}

TEST_F(CudaSelfCheck, ACallTooLargeToCheckIsSaidToRunUnchecked) {
  const auto kernels = make_kernels(*device, {});
  const auto memory = device->allocate(1);
  const View vast{memory.get(), 1 << 20, 1 << 20, 1 << 20, DType::bf16};
  ::testing::internal::CaptureStderr();
  EXPECT_EQ(kernels->rehearse([&] { kernels->gemm({.a = vast, .b = vast, .out = vast}, {}); }), "");
  EXPECT_THAT(::testing::internal::GetCapturedStderr(), says("too little memory", "bf16[1048576, 1048576]"));
}

#ifdef WEFT_CUDA_HOST

TEST_F(CudaSelfCheck, AWrongLibraryIsCaughtAtItsFirstUse) {
  const auto layer = [](Rig& rig) { run_linear_layer(rig, 40, 16, 24); };
  const auto attend = [](Rig& rig) { run_attention(rig, {.seq = 40, .head_dim = 16, .group = 2}, 2, 1); };
  {
    const PlantedFault fault("cublas");
    EXPECT_THAT(fallbacks({}, layer), ElementsAre(says("cuBLASLt", "self-check", "a bf16[40, 24] transposed")));
  }
  for (const char* name : {"cudnn_forward", "cudnn_backward"}) {
    const PlantedFault fault(name);
    EXPECT_THAT(fallbacks({}, attend), ElementsAre(says("cuDNN", "self-check", "seq 40"))) << name;
  }
}

TEST_F(CudaSelfCheck, ALibraryThatRefusesIsReportedWithItsReason) {
  {
    const PlantedFault fault("cublas_refuses");
    const auto lines = fallbacks({}, [](Rig& rig) { run_linear_layer(rig, 4, 8, 8); });
    EXPECT_THAT(lines, ::testing::AllOf(::testing::SizeIs(4), ::testing::Each(says("cuBLASLt", "no algorithm"))));
  }
  const PlantedFault fault("cudnn_old");
  EXPECT_THAT(fallbacks({}, [](Rig& rig) { run_attention(rig, {.seq = 9, .head_dim = 8}, 1, 1); }),
              ElementsAre(says("9.10", "9.16"), says("9.10", "9.16")));
}

TEST_F(CudaSelfCheck, AHopperKernelThatWouldHangIsNeverLeftToWait) {
  const auto layer = [](Rig& rig) { run_linear_layer(rig, 64, 64, 64); };
  {
    const PlantedFault fault("hopper_stall");
    EXPECT_THAT(fallbacks({}, layer), ElementsAre(says("Hopper", "stalled")));
  }
  const PlantedFault fault("hopper_registers");
  EXPECT_THAT(fallbacks({.linear = LinearKernels::custom}, layer), ::testing::Contains(says("Hopper", "160", "168")));
}

// The planted fault shows which calls the Hopper kernel is offered. The emulated GPU has two multiprocessors.
TEST_F(CudaSelfCheck, TheFixedRuleFusesSwiGluWhereItFillsTheGpuAndOnlyAfterACheck) {
  const PlantedFault fault("hopper_registers");
  const auto large = [](Rig& rig) { run_linear_layer(rig, 136, 64, 64); };
  EXPECT_THAT(fallbacks({.deterministic = true}, large),
              ElementsAre(says("for linear_swiglu("), says("for linear_swiglu_backward(")));
  EXPECT_THAT(fallbacks({.deterministic = true}, [](Rig& rig) { run_linear_layer(rig, 64, 64, 64); }), IsEmpty());
  EXPECT_THAT(fallbacks({.self_check = false}, large), IsEmpty());
  EXPECT_THAT(fallbacks({.linear = LinearKernels::cublas}, large), IsEmpty());
}

TEST_F(CudaSelfCheck, DeterministicAttentionIsCudnnsUnlessItsBackwardPassNeedsTooMuchMemory) {
  cuda::Workspace workspace(*device);
  const auto memory = device->allocate(1);
  const auto is_cudnns = [&](bool deterministic, int64_t seq, bool backward) {
    const View x{memory.get(), seq, 64, 64, DType::bf16}, grad = backward ? x : View{};
    const cuda::Attention operands{x,    x,    x,    x,   x.row<float>(0), {.seq = seq, .head_dim = 64}, {},
                                   grad, grad, grad, grad};
    return cuda::make_cudnn_attention(deterministic)->is_meant_for(cuda::Queue(workspace), operands);
  };
  EXPECT_TRUE(is_cudnns(true, 1024, true));
  EXPECT_FALSE(is_cudnns(true, 16384, true));
  EXPECT_TRUE(is_cudnns(true, 16384, false));
  EXPECT_TRUE(is_cudnns(false, 16384, true));
}

#endif

}  // namespace
}  // namespace weft::testing
