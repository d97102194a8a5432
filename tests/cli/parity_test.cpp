#include <fmt/format.h>

#include <cmath>

#include "tests/cli/command.h"
#include "tests/support/devices.h"

// weft train against what transformers computed for tests/fixtures.

namespace weft::testing {

using namespace detail;

namespace {

constexpr size_t kFixtureSteps = 10;

struct Tolerance {
  const char* dtype;
  double loss;
  double grad_norm;
};
constexpr Tolerance kF32{"f32", 2e-5, 2e-4}, kBf16{"bf16", 5e-3, 3e-2};

JsonField expected_of(const std::string& model) {
  return JsonField::parse(contents_of("tests/fixtures/" + model + "/expected.json"), model);
}

class Transformers : public DeviceTest {
 protected:
  /// Emulated CUDA kernels are thousands of times slower than real ones. Three steps take in a plain run, a
  /// graph's capture and its replay.
  static size_t steps() { return WEFT_CUDA_EMULATED && GetParam().device == DeviceKind::cuda ? 3 : kFixtureSteps; }

  static std::string backend() {
    if (GetParam().device == DeviceKind::cpu) return "--device cpu";
    return GetParam().linear == LinearKernels::custom ? "--device cuda --linear custom"
                                                      : "--device cuda --linear cublas";
  }

  /// The fixture "NAME-lora" is an adapter for the model "NAME".
  static std::string train_command(const std::string& fixture) {
    if (!fixture.ends_with("-lora")) return train_fixture(fixture);
    return train_fixture(fixture.substr(0, fixture.rfind('-'))) + "--adapter tests/fixtures/" + fixture;
  }

  void expect_agreement(const std::string& model, const Tolerance& tolerance, const std::string& options) {
    SCOPED_TRACE(fmt::format("{} in {} with {}", model, tolerance.dtype, options));
    const std::string metrics = scratch / "metrics.jsonl";
    ASSERT_TRUE(
        succeeds(fmt::format("{} {} --dtype {} --steps {} --no-shuffle --schedule constant --warmup 0 --metrics {} {}",
                             train_command(model), backend(), tolerance.dtype, steps(), metrics, options)));
    for (const auto& [key, relative] : {std::pair{"loss", tolerance.loss},
                                        {"grad_norm", tolerance.grad_norm},
                                        {"balance_loss", tolerance.grad_norm}}) {
      if (!expected_of(model)[key]) continue;
      const std::vector<double> actual = metric(metrics, key);
      const std::vector<JsonField> expected = expected_of(model)[key].elements();
      ASSERT_EQ(actual.size(), steps());
      for (size_t step = 0; step < steps(); ++step) {
        EXPECT_NEAR(actual[step] / expected[step].number(0, INFINITY), 1, relative) << key << " of step " << step + 1;
      }
    }
  }

  void expect_llama_to_agree_on(const std::string& mesh) {
    for (const Tolerance& tolerance : {kF32, kBf16}) expect_agreement("llama", tolerance, "--mesh " + mesh);
  }

  /// Also that the export holds the weights that transformers ended with, as far as their loss can tell.
  void expect_family_to_agree(const std::string& model, const std::string& options) {
    expect_agreement(model, kF32, options + " --export " + scratch / "export");
    if (steps() < kFixtureSteps) return;
    const char* exported_as = is_file(scratch / "export/adapter_config.json") ? "--adapter" : "--model";
    const std::string base = model.substr(0, model.find("-lora"));
    ASSERT_TRUE(succeeds(fmt::format("{} {} {} --steps 0 --batch 16 --metrics {}", train_fixture(base), exported_as,
                                     scratch / "export", scratch / "final.jsonl")));
    EXPECT_NEAR(
        metric(scratch / "final.jsonl", "validation_loss").at(0) / expected_of(model)["final_loss"].number(0, INFINITY),
        1, kF32.loss);
  }

  Scratch scratch;
};

INSTANTIATE_TEST_SUITE_P(, Transformers, ::testing::ValuesIn(kBackends), ::testing::PrintToStringParamName());

TEST_P(Transformers, AgreesOnOneDevice) { expect_llama_to_agree_on("dp=1"); }
TEST_P(Transformers, AgreesOnDp2) { expect_llama_to_agree_on("dp=2"); }
TEST_P(Transformers, AgreesOnDp3) { expect_llama_to_agree_on("dp=3"); }
TEST_P(Transformers, AgreesOnTp2) { expect_llama_to_agree_on("tp=2"); }
TEST_P(Transformers, AgreesOnDp2Tp2) { expect_llama_to_agree_on("dp=2,tp=2"); }
TEST_P(Transformers, AgreesOnDp4Tp2) { expect_llama_to_agree_on("dp=4,tp=2"); }

TEST_P(Transformers, AgreesOnPp2) { expect_llama_to_agree_on("pp=2"); }
TEST_P(Transformers, AgreesOnPp2Dp2Tp2) { expect_family_to_agree("qwen2", "--mesh pp=2,dp=2,tp=2 --async-tp on"); }

TEST_P(Transformers, AgreesWithReplicasAccumulationAndRecompute) {
  expect_family_to_agree("llama", "--mesh replicate=2 --micro-batch 1 --recompute block");
}

TEST_P(Transformers, AgreesOnLlama3RopeBiasesAndAPaddingToken) { expect_family_to_agree("llama3", "--mesh dp=2,tp=2"); }
TEST_P(Transformers, AgreesOnYarnWithNineHeadsOverCp) { expect_family_to_agree("yarn", "--mesh cp=2 --micro-batch 1"); }
TEST_P(Transformers, AgreesOnMistralsWindow) { expect_family_to_agree("mistral", "--mesh tp=2"); }
TEST_P(Transformers, AgreesOnQwen2) { expect_family_to_agree("qwen2", "--mesh tp=3"); }
TEST_P(Transformers, AgreesOnQwen3) {
  expect_family_to_agree("qwen3", "--mesh dp=2,tp=2 --micro-batch 1 --no-reshard --reduce-once");
}
TEST_P(Transformers, AgreesOnGpt2) { expect_family_to_agree("gpt2", "--mesh dp=2,tp=2"); }
TEST_P(Transformers, AgreesOnGemma3) { expect_family_to_agree("gemma3", "--mesh dp=2,tp=2"); }

TEST_P(Transformers, AgreesOnQwen3MoeWithItsBalancingLoss) { expect_family_to_agree("qwen3_moe", "--mesh ep=3"); }
TEST_P(Transformers, AgreesOnMixtralWithFusedExperts) { expect_family_to_agree("mixtral", "--mesh dp=2,ep=2,tp=2"); }

class Mixtures : public Transformers {};
INSTANTIATE_TEST_SUITE_P(, Mixtures, ::testing::Values(kBackends[0]), ::testing::PrintToStringParamName());

TEST_P(Mixtures, AgreeOnOneRankWithMicroBatches) { expect_agreement("qwen3_moe", kF32, "--micro-batch 3"); }
TEST_P(Mixtures, AgreeInAPipelineWithRecompute) {
  expect_agreement("qwen3_moe", kF32, "--mesh pp=2,ep=2 --recompute block");
}
TEST_P(Mixtures, AgreeWithContextParallel) {
  expect_agreement("qwen3_moe", kF32, "--mesh ep=2,cp=3 --recompute cheap");
}

TEST_P(Transformers, AgreesOnGpt2AndGemma3InBf16) {
  expect_agreement("gpt2", kBf16, "--mesh pp=2,cp=2 --recompute cheap");
  expect_agreement("gemma3", kBf16, "--mesh cp=3 --recompute block");
}

TEST(Gpt2Run, SaysThatItHasNoDropoutAndRefusesMorePositionsThanItHas) {
  const Outcome outcome = Command(train_fixture("gpt2") + "--steps 1").wait();
  EXPECT_EQ(outcome.status, 0);
  EXPECT_NE(outcome.out.find("without its dropout"), std::string::npos) << outcome.out;
  EXPECT_TRUE(refuses(train_fixture("gpt2") + "--seq 65", {"--seq 65", "64 positions"}));
}

TEST_P(Transformers, AgreesWithPeftInBf16) { expect_agreement("llama-lora", kBf16, "--mesh tp=2"); }

class Peft : public Transformers {};
INSTANTIATE_TEST_SUITE_P(, Peft, ::testing::Values(kBackends[0]), ::testing::PrintToStringParamName());

TEST_P(Peft, AgreesOnDp2Tp2) { expect_family_to_agree("llama-lora", "--mesh dp=2,tp=2 --async-tp on"); }
TEST_P(Peft, AgreesOnDp3AndMerges) { expect_family_to_agree("llama-lora", "--mesh dp=3 --merge"); }
TEST_P(Peft, AgreesOnPp2WithRsLoraOnSomeLayers) { expect_family_to_agree("qwen2-lora", "--mesh pp=2"); }
TEST_P(Peft, AgreesOnGpt2sFusedProjection) { expect_family_to_agree("gpt2-lora", "--mesh tp=2"); }

}  // namespace
}  // namespace weft::testing
