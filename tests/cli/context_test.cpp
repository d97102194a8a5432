// Extending a model's context from the command line.

#include "tests/cli/runs.h"

namespace weft::testing {

using namespace detail;

namespace {

class LongerContext : public Runs {
 protected:
  JsonField config_in(const std::string& folder) const {
    return JsonField::parse(contents_of(scratch / folder + "/config.json"), folder);
  }
  void expect_losses(const std::string& run, const std::vector<double>& expected) const {
    EXPECT_THAT(logged(run, "loss"), ::testing::Pointwise(::testing::DoubleNear(2e-5), expected));
  }
};

TEST_F(LongerContext, ARunKeepsItsRopeAcrossResumesOnMeshesWithAndWithoutCp) {
  const std::string options =
      "--rope-scaling yarn --rope-factor 4 --rope-original-seq 4 --rope-theta 50 --batch 1 "
      "--schedule constant --warmup 0 ";
  ASSERT_TRUE(ok(train(options + "--steps 3 --out whole")));
  ASSERT_TRUE(ok(train(options + "--steps 1 --mesh dp=2 --out run")));
  ASSERT_TRUE(ok(weft(launcher() + "train --out run --steps 2 --mesh cp=2")));
  ASSERT_TRUE(ok(train("--out run --batch 1 --steps 3 --mesh tp=2 --export model")));
  expect_losses("run", logged("whole", "loss"));

  for (const char* spelling : {"rope_scaling", "rope_parameters"}) {
    const JsonField rope = config_in("model")[spelling];
    EXPECT_EQ(rope["rope_type"].string(), "yarn");
    EXPECT_EQ(rope["factor"].number(0, 100), 4);
    EXPECT_EQ(rope["original_max_position_embeddings"].integer(0, 100), 4);
  }
  EXPECT_EQ(config_in("model")["rope_theta"].number(0, 100), 50);
  EXPECT_TRUE(is_refusal(weft("train --out run --steps 4 --rope-factor 8"), {"yarn scaling by 4", "--resume-from"}));
}

TEST_F(LongerContext, ABranchExtendsTheContextAndScalesFromThatOfPretraining) {
  ASSERT_TRUE(ok(train("--steps 1 --out short")));
  ASSERT_TRUE(ok(weft("train --resume-from short --steps 2 --seq 32 --rope-scaling yarn --rope-factor 2 --out long")));
  ASSERT_TRUE(ok(weft("train --resume-from long --steps 3 --rope-factor 8 --out longer --export model")));
  EXPECT_EQ(config_in("model")["rope_parameters"]["original_max_position_embeddings"].integer(0, INT32_MAX), 2048);
  EXPECT_EQ(config_in("model")["max_position_embeddings"].integer(0, INT32_MAX), 8 * 2048);
}

TEST_F(LongerContext, Gemma3ChangesOnlyTheRopeOfItsLayersWithoutAWindow) {
  ASSERT_TRUE(succeeds(train_fixture("gemma3") + "--steps 0 --rope-factor 8 --export " + scratch / "model"));
  const JsonField ropes = config_in("model")["rope_parameters"];
  EXPECT_EQ(ropes["full_attention"]["factor"].number(0, 100), 8);
  EXPECT_EQ(ropes["sliding_attention"]["rope_type"].string(), "default");
}

TEST_F(LongerContext, OptionsThatCannotTakeEffectAreRefused) {
  EXPECT_TRUE(is_refusal(train("--rope-scaling yarn"), {"--rope-factor", "2048 positions"}));
  EXPECT_TRUE(is_refusal(train("--rope-factor 2"), {"--rope-scaling"}));
  EXPECT_TRUE(refuses(train_fixture("gpt2") + "--rope-theta 100", {"no RoPE"}));
  EXPECT_TRUE(refuses(train_fixture() + "--lora 2 --rope-theta 100 --export " + scratch / "adapter", {"--merge"}));
}

}  // namespace
}  // namespace weft::testing
