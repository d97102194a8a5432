#include <csignal>

#include "tests/cli/runs.h"

namespace weft::testing {
namespace {

using ::testing::DoubleNear;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::Pointwise;

using Recipe = Runs;

TEST_F(Recipe, AMixGivesTheSameSamplesOnAnyMeshAndAcrossAResume) {
  write_text("a1.txt", "abcdefg", 100);
  write_text("a2.txt", "hijklmnopqr", 100);
  const std::string mix =
      "train --model model.json --data 'a*.txt:0.7' text.txt:0.3 --seq 16 --batch 3 --lr 0.01 --decay-steps 8 "
      "--device cpu --threads 1 ";
  ASSERT_TRUE(ok(weft(mix + "--steps 8 --out whole")));
  ASSERT_TRUE(ok(weft(mix + "--steps 3 --out parts --mesh dp=2,tp=2")));
  ASSERT_TRUE(ok(weft(launcher() + "train --steps 5 --mesh dp=2 --out " + scratch / "parts", "cd /")));
  ASSERT_TRUE(ok(weft("train --steps 8 --out parts --mesh dp=3 --data 'a*.txt:7' text.txt:3")));
  EXPECT_THAT(logged("parts", "loss"), Pointwise(DoubleNear(2e-5), logged("whole", "loss")));
  EXPECT_THAT(open_checkpoint(scratch / "parts").attribute("taken"), ::testing::MatchesRegex(".* 17 .* 7"));

  EXPECT_TRUE(is_refusal(weft("train --out parts --data 'a*.txt:1' text.txt:1"), {"other data", "--resume-from"}));
  EXPECT_TRUE(is_refusal(train("--data a1.txt:0.5"), {"text.txt has none"}));
  EXPECT_TRUE(is_refusal(train("--data a1.txt:0"), {"above 0"}));
}

TEST_F(Recipe, EpochsEndExactlyAndNoStepSpansTwo) {
  ASSERT_TRUE(ok(train("--epochs 2 --batch 40 --steps 2 --out run")));
  ASSERT_TRUE(ok(weft("train --epochs 2 --batch 50 --mesh dp=2 --out run")));
  EXPECT_THAT(logged("run", "targets"), ElementsAre(16 * 40, 16 * 40, 16 * 16, 16 * 50, 16 * 46));
  EXPECT_EQ(logged("run", "tokens_seen").back(), 2 * 16 * 96);
}

TEST_F(Recipe, OnePassStaysOnePassWhenAResumeChangesTheBatch) {
  ASSERT_TRUE(ok(train("--batch 4 --steps 10 --out run")));
  ASSERT_TRUE(ok(weft("train --batch 8 --unset steps --out run")));
  EXPECT_EQ(open_checkpoint(scratch / "run").attribute("position"), "96");
  EXPECT_THAT(saved("run"), ElementsAre(17, 10));
}

TEST_F(Recipe, TheRatesFollowTheirSchedules) {
  const auto rates = [&](const std::string& options) {
    EXPECT_TRUE(ok(train("--lr 0.01 --metrics log " + options)));
    return metric(scratch / "log", "lr");
  };
  const auto are = [](const std::vector<double>& expected) { return Pointwise(DoubleNear(1e-12), expected); };
  EXPECT_THAT(rates("--steps 6 --warmup 2 --schedule linear"), are({0.005, 0.01, 0.0075, 0.005, 0.0025, 0}));
  EXPECT_THAT(rates("--steps 5 --warmup 1 --schedule wsd --cooldown 2 --min-lr 0.002"),
              are({0.01, 0.01, 0.01, 0.006, 0.002}));
  EXPECT_THAT(rates("--steps 4 --min-lr 0.004"), are({0.005, 0.01, 0.007, 0.004}));
  EXPECT_THAT(rates("--steps 1"), are({0.01}));
}

TEST_F(Recipe, BetasAndEpsilonReachTheOptimizer) {
  ASSERT_TRUE(ok(train("--steps 2 --betas 0.5 0.75 --eps 1e6 --weight-decay 0 --batch 96 --out run")));
  std::array<float, 2> corrections{};
  open_checkpoint(scratch / "run")
      .tensors()
      .read("bias_corrections", {{0, 2}}, reinterpret_cast<std::byte*>(&corrections), DType::f32);
  EXPECT_THAT(corrections, ElementsAre(0.75F, 0.4375F));
  // So large an epsilon all but stops the update.
  EXPECT_NEAR(logged("run", "loss")[1], logged("run", "loss")[0], 1e-5);
}

TEST_F(Recipe, EachNamedValidationSetGetsItsOwnScore) {
  write_text("digits.txt", "0123456789", 161);
  const std::string score = "--steps 0 --batch 48 --validation ";
  ASSERT_TRUE(ok(train(score + "digits.txt --metrics alone")));
  ASSERT_TRUE(ok(train(score + "prose=text.txt digits=digits.txt --mesh dp=2 --metrics both")));
  const auto both = [&](const char* key) { return metric(scratch / "both", key).at(0); };
  EXPECT_NEAR(both("validation_loss/digits"), metric(scratch / "alone", "validation_loss").at(0), 1e-5);
  EXPECT_EQ(both("validation_tokens/prose"), 1536);
  EXPECT_NEAR(both("validation_loss"),
              (160 * both("validation_loss/digits") + 1536 * both("validation_loss/prose")) / 1696, 1e-9);
}

TEST_F(Recipe, TheBannerSaysWhenWeightsAreRandomAndTextIsReadAsBytes) {
  const std::string fresh = train("--steps 1 --out run").out;
  EXPECT_THAT(fresh, HasSubstr("weights are random"));
  EXPECT_THAT(fresh, HasSubstr("read as bytes"));
  EXPECT_THAT(Command(train_fixture() + "--steps 1").wait().out, Not(::testing::ContainsRegex("random|as bytes")));
  // Each of 32 tokens meets seven matrices of 8 x 8, 16 x 8 numbers in attention, and the head of 256 x 8.
  EXPECT_DOUBLE_EQ(logged("run", "flops_per_second").at(0) * logged("run", "step_seconds").at(0), 6 * 2624 * 32);
}

}  // namespace
}  // namespace weft::testing
