#include "tests/cli/runs.h"

namespace weft::testing {
namespace {

using MuonRuns = Runs;

/// The parameters for which the newest checkpoint in `folder` has the optimizer's tensor `state`.
std::vector<std::string> parameters_with(const std::string& state, const std::string& folder) {
  std::vector<std::string> names;
  for (const std::string& name : open_checkpoint(folder).tensors().names()) {
    if (name.starts_with(state + '/')) names.push_back(name.substr(state.size() + 1));
  }
  return names;
}

TEST_F(MuonRuns, ResumeOnAnyMeshButNotWithAnotherOptimizer) {
  ASSERT_TRUE(ok(train("--optimizer muon --decay-steps 6 --steps 6 --out whole")));
  ASSERT_TRUE(ok(train("--optimizer muon --decay-steps 6 --steps 2 --out parts --mesh dp=2,tp=2")));
  ASSERT_TRUE(ok(weft(launcher() + "train --steps 4 --mesh dp=2 --out parts")));
  ASSERT_TRUE(ok(weft("train --steps 6 --mesh replicate=3 --out parts")));
  EXPECT_THAT(logged("parts", "loss"), ::testing::Pointwise(::testing::DoubleNear(2e-5), logged("whole", "loss")));

  EXPECT_TRUE(is_refusal(weft("train --steps 8 --out parts --optimizer adamw"), {"--optimizer muon", "--model"}));
  ASSERT_TRUE(ok(train("--model parts/step-00000006 --steps 1 --out adamw")));
  EXPECT_TRUE(is_refusal(weft("train --resume-from adamw --steps 2 --out branch --optimizer muon"),
                         {"--optimizer adamw", "--model adamw/step-00000001"}));
}

TEST_F(MuonRuns, TakeTheProjectionsMatricesAndTheirAdaptersAndLeaveTheRestToAdamW) {
  using ::testing::Each, ::testing::IsEmpty, ::testing::MatchesRegex, ::testing::Not;
  const std::string options = "--optimizer muon --steps 1 --out ";
  ASSERT_TRUE(succeeds(train_fixture("gpt2") + options + scratch / "gpt2"));
  const auto is_projection = MatchesRegex(R"(h\..*\.([qkvc]_proj|c_fc)\.weight)");
  EXPECT_THAT(parameters_with("momentum_buffer", scratch / "gpt2"), AllOf(Not(IsEmpty()), Each(is_projection)));
  EXPECT_THAT(parameters_with("exp_avg", scratch / "gpt2"), AllOf(Not(IsEmpty()), Each(Not(is_projection))));

  ASSERT_TRUE(succeeds(train_fixture("gpt2") + "--lora 2 --lr 0 --mesh pp=2 " + options + scratch / "lora"));
  EXPECT_THAT(parameters_with("momentum_buffer", scratch / "lora"),
              AllOf(Not(IsEmpty()), Each(MatchesRegex(".*lora_[AB]"))));
  EXPECT_THAT(parameters_with("exp_avg", scratch / "lora"), IsEmpty());
}

}  // namespace
}  // namespace weft::testing
