#include <filesystem>

#include "tests/cli/runs.h"

namespace weft::testing {

using namespace detail;

namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;

using Options = Runs;

TEST_F(Options, TheFolderAloneResumesFromAnywhereAndALaterOptionStays) {
  const std::string recipe =
      "--schedule wsd --cooldown 3 --decay-steps 6 --min-lr 1e-4 --betas 0.8 0.9 --eps 1e-6 --seed 7 --clip 0.5 "
      "--no-cudnn --no-shuffle=false ";
  ASSERT_TRUE(ok(train(recipe + "--steps 6 --out whole")));
  ASSERT_TRUE(ok(train(recipe + "--steps 2 --out parts --metrics log.jsonl --export model")));
  remove_path(scratch / "model.json");
  ASSERT_TRUE(ok(weft("train --steps 6 --out " + scratch / "parts", "cd /")));
  EXPECT_EQ(logged("parts", "loss"), logged("whole", "loss"));
  EXPECT_EQ(contents_of(scratch / "log.jsonl"), contents_of(scratch / "parts/metrics.jsonl"));
  EXPECT_THAT(contents_of(scratch / "model/config.json"), HasSubstr(R"("step": "6")"));
  EXPECT_THAT(contents_of(scratch / "parts/weft-run.toml"), HasSubstr("no-cudnn = true\nno-shuffle = false"));
  EXPECT_THAT(weft("train --out parts").out, HasSubstr("The run has ended"));

  ASSERT_TRUE(ok(weft("train --out parts --steps 7 --unset metrics")));
  EXPECT_EQ(metric(scratch / "log.jsonl", "step").size(), 6U);
  EXPECT_THAT(logged("parts", "tokens_seen"), ElementsAre(32, 64, 96, 128, 160, 192, 224));
  EXPECT_TRUE(std::ranges::is_sorted(logged("parts", "wall_seconds")));
}

TEST_F(Options, ARunMayHaveTheNameOfItsPreset) {
  ASSERT_TRUE(ok(train("--model tiny --steps 0 --out tiny")));
  EXPECT_TRUE(ok(weft("train --out tiny --steps 1")));
}

TEST_F(Options, ScoringARunChangesNothingThatItResumesWith) {
  ASSERT_TRUE(ok(train("--steps 2 --out run")));
  const std::string before = contents_of(scratch / "run/weft-run.toml");
  EXPECT_THAT(weft("train --out run --steps 0 --validation text.txt --batch 48").out, HasSubstr("step 2  validation"));
  EXPECT_TRUE(is_refusal(weft("train --out run --steps 3 --seq 8"), {"seq was 16", "--resume-from run/step-00000002"}));
  EXPECT_EQ(contents_of(scratch / "run/weft-run.toml"), before);
}

TEST_F(Options, ARefusalNamesTheSavedOptionBehindIt) {
  scratch.write("held.txt", "a little text to hold out");
  ASSERT_TRUE(ok(train("--steps 1 --out run --min-lr 1e-3 --validation held.txt --mesh pp=2 --cuts norm")));
  const std::string resume = "train --out run --steps 2 ";
  EXPECT_TRUE(is_refusal(weft(resume + "--mesh dp=2"), {"--cuts norm comes from the saved run", "--unset cuts"}));
  EXPECT_TRUE(is_refusal(weft(resume + "--lr 1e-4"), {"--unset min-lr"}));
  EXPECT_THAT(weft(resume + "--min-lr 1").err, Not(HasSubstr("--unset")));
  EXPECT_TRUE(is_refusal(weft(resume, "rm held.txt"), {"--unset validation"}));
  EXPECT_TRUE(ok(weft(resume + "--mesh dp=2 --lr 1e-4 --unset cuts min-lr validation")));
}

TEST_F(Options, TrueAndFalseAreNoPaths) {
  for (const char* line : {"export = false", "out = true", "validation = [false]"}) {
    scratch.write("run.toml", line);
    const Outcome outcome = train("--steps 1 --config run.toml");
    EXPECT_EQ(outcome.status, 2);
    EXPECT_TRUE(is_refusal(outcome, {"takes a path"}));
  }
}

TEST_F(Options, AnyFileNameSurvivesBeingSaved) {
  for (const std::string name : {"a \"b\" #c, [d]\\e\n=f.txt", "caf\xe9.txt", "1e3", "odd:0.5"}) {
    remove_path(scratch / "run");
    write_text(name, name, 200);
    ASSERT_TRUE(ok(train(fmt::format("--data '{0}' --validation '{0}' --steps 1 --out run", name))));
    EXPECT_THAT(weft("train --out run --steps 2").out, HasSubstr("step 2  validation")) << name;
  }
}

TEST_F(Options, AConfigFileMeansTheSameHoweverItWasSavedAndTheCommandLineWins) {
  ASSERT_TRUE(ok(train("--steps 2 --no-shuffle --weight-decay 0.5 --betas 0.5 0.6 --mesh dp=2,tp=1 --out typed")));
  const std::string plain = R"(model = "model.json"
data = [
  "text.txt",  # A comment, in a list.
]

seq = 16
batch = 64
lr = 1e-2
steps = 2
device = 'cpu'
mesh = "dp=2,tp=1"
no-shuffle = true
weight_decay = 0.5
betas = [0.5, 0.6])";
  std::string windows = "\xEF\xBB\xBF[train]\r\n";
  for (const char c : plain) windows += c == '\n' ? "\r\n\r\n" : std::string(1, c);
  for (const auto& [name, text] : {std::pair{"plain", plain}, {"windows", windows}}) {
    scratch.write("run.toml", text);
    ASSERT_TRUE(ok(weft(fmt::format("train --batch 2 --config run.toml --out {}", name))));
    EXPECT_EQ(logged(name, "loss"), logged("typed", "loss"));
  }
  ASSERT_TRUE(ok(weft("train --config typed/weft-run.toml --out again")));
  EXPECT_EQ(logged("again", "loss"), logged("typed", "loss"));
}

TEST_F(Options, AMistakeIsNamedWithWhatWasMeant) {
  const auto is_misuse = [](const Outcome& outcome, std::initializer_list<std::string_view> phrases) {
    EXPECT_EQ(outcome.status, 2) << outcome.err;
    return is_refusal(outcome, phrases);
  };
  EXPECT_TRUE(is_misuse(train("--setps 3"), {"--setps", "did you mean --steps?"}));
  EXPECT_TRUE(is_misuse(train("--batch_size=3"), {"did you mean --batch?"}));
  EXPECT_TRUE(is_misuse(train("--learning-rate 3"), {"did you mean --lr?"}));
  EXPECT_TRUE(is_misuse(weft("trian"), {"did you mean train?"}));
  EXPECT_THAT(train("--frobnicate").err, Not(HasSubstr("did you mean")));
  for (const char* options : {"--mesh dp=", "--save-every 5d", "--skip-batches 2", "--out a --no-save", "--cooldown 2",
                              "--betas 0.9", "--betas 0.9 1", "--validate-every 2"}) {
    EXPECT_TRUE(is_misuse(train(options), {})) << options;
  }
  for (const auto& [text, phrase] : {std::pair{"wamrup = 3", "did you mean warmup?"},
                                     {"warmup = -1", "whole number"},
                                     {"warmup = [1, 2]", "2 values"},
                                     {"\nschedule = linear", "line 2"}}) {
    scratch.write("bad.toml", text);
    EXPECT_TRUE(is_misuse(train("--config bad.toml"), {"bad.toml", phrase}));
  }
}

// tests/fixtures/run-v1 is never made again: it stands for the folders that users hold. Its data lies inside it.
TEST_F(Options, AFolderOfVersionOneResumesWhereverItHasMoved) {
  std::filesystem::copy("tests/fixtures/run-v1", scratch / "run", std::filesystem::copy_options::recursive);
  const std::vector<double> whole = logged("run", "loss");
  ASSERT_EQ(whole.size(), 4U);
  ASSERT_TRUE(ok(weft("train --out run")));
  EXPECT_THAT(saved("run"), ElementsAre(4, 2));
  EXPECT_THAT(logged("run", "loss"), ::testing::Pointwise(::testing::DoubleNear(2e-5), whole));

  std::string text = contents_of(scratch / "run/weft-run.toml");
  scratch.write("run/weft-run.toml", text.replace(text.find("version = 1"), 11, "version = 2"));
  EXPECT_TRUE(is_refusal(weft("train --out run"), {"version 2", "newer weft"}));
}

// weft 0.1 wrote tests/fixtures/run-0.1 with --keep 0, and exported its last step to the folder "model" inside it.
TEST_F(Options, AFolderOfTheFirstReleaseResumesWithAllItsCheckpointsKept) {
  std::filesystem::copy("tests/fixtures/run-0.1", scratch / "run", std::filesystem::copy_options::recursive);
  const std::string data = std::filesystem::absolute("tests/fixtures/tokens.bin");
  const Outcome outcome =
      weft("train --out run --steps 7 --save-every 1 --device cpu --export run/model --data " + data);
  ASSERT_TRUE(ok(outcome));
  EXPECT_THAT(outcome.out, Not(HasSubstr("is now")));
  EXPECT_THAT(saved("run"), ElementsAre(7, 6, 3, 2, 1));
  EXPECT_THAT(logged("run", "step"), ElementsAre(1, 2, 3, 4, 5, 6, 7));
  EXPECT_THAT(logged("run", "loss"),
              ::testing::Pointwise(::testing::DoubleNear(2e-5), metric(scratch / "run/unbroken.jsonl", "loss")));
}

}  // namespace
}  // namespace weft::testing
