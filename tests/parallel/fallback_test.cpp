// Jobs on emulated GPUs whose libraries give wrong results.

#include "tests/parallel/llama_run.h"
#include "tests/support/fallbacks.h"

namespace weft::testing {
namespace {

using ::testing::IsEmpty;
using ::testing::UnorderedElementsAre;

class Fallback : public ::testing::Test {
 protected:
  /// Three steps: one runs plainly, one is captured and one is replayed. Two ranks get different numbers of samples.
  static Outcome train_on(const MeshShape& shape, const KernelOptions& kernels) {
    LlamaRun run{.options = {.dtype = DType::bf16}, .batch = 3, .steps = 3};
    run.config.layers = 2;
    run.config.head_dim = 8;
    return train(run, shape, {.device = DeviceKind::cuda, .kernels = kernels, .timeout = std::chrono::minutes(2)});
  }

  /// The job must end with the very bits of one that never used the faulty library on any rank.
  static std::vector<std::string> survive(const char* fault, const MeshShape& shape, KernelOptions without_library) {
    without_library.self_check = false;
    const Outcome expected = train_on(shape, without_library);
    const Outcome healthy = train_on(shape, {.self_check = false});
    EXPECT_FALSE(healthy == expected) << "the bits don't tell whether the library ran";
    const PlantedFault planted(fault);
    EXPECT_FALSE(close_to(train_on(shape, {.self_check = false}).grad_norms, healthy.grad_norms, 1e-3))
        << "a harmless fault";
    return fallbacks_of([&] { EXPECT_TRUE(train_on(shape, {}) == expected); });
  }

 private:
  EmulatedGpus gpus_{kMaxThreadRanks};
};

TEST_F(Fallback, NothingFallsBackOrChangesWhereNothingIsWrong) {
  const MeshShape mesh{{"tp", 2}};
  EXPECT_THAT(fallbacks_of([&] { EXPECT_TRUE(train_on(mesh, {}) == train_on(mesh, {.self_check = false})); }),
              IsEmpty());
}

TEST_F(Fallback, OneDeviceSurvivesAWrongCudnn) {
  EXPECT_THAT(survive("cudnn_forward", {{"dp", 1}}, {.cudnn = false}),
              UnorderedElementsAre(says("cuDNN", "self-check on attention(seq 6")));
}

TEST_F(Fallback, OneDeviceSurvivesAWrongCublas) {
  EXPECT_THAT(survive("cublas", {{"dp", 1}}, {.linear = LinearKernels::custom}),
              UnorderedElementsAre(says("cuBLASLt", "self-check on gemm(")));
}

TEST_F(Fallback, EveryShardLeavesTheCudnnThatFailedOnOne) {
  EXPECT_THAT(survive("cudnn_backward:1", {{"dp", 2}}, {.cudnn = false}),
              UnorderedElementsAre(says("cuDNN", "self-check on attention_backward(seq 6"),
                                   says("cuDNN on every rank", "rank 1")));
}

TEST_F(Fallback, EveryStageLeavesTheCublasThatFailedOnOne) {
  EXPECT_THAT(survive("cublas:1", {{"pp", 2}}, {.linear = LinearKernels::custom}),
              UnorderedElementsAre(says("cuBLASLt", "self-check on gemm("), says("cuBLASLt on every rank", "rank 1")));
}

}  // namespace
}  // namespace weft::testing
