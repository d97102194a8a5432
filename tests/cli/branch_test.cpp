#include "tests/cli/runs.h"

namespace weft::testing {

using namespace detail;

namespace {

using ::testing::DoubleNear;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Pointwise;

class Branch : public Runs {
 protected:
  std::string attribute(const std::string& run, const std::string& key) const {
    return open_checkpoint(scratch / run).attribute(key);
  }
};

TEST_F(Branch, ARewindRepeatsTheRunWithItsOptimizerAndLeavesItsOutputsAlone) {
  ASSERT_TRUE(ok(train("--steps 6 --save-every 3 --out run --metrics log.jsonl --export model")));
  const std::string log = contents_of(scratch / "log.jsonl"), config = contents_of(scratch / "model/config.json");
  const std::vector<double> whole = logged("run", "loss");
  const std::string rewind = "train --resume-from run/step-00000003 --mesh dp=2 --out again";
  ASSERT_TRUE(ok(weft(launcher() + rewind)));
  EXPECT_THAT(logged("again", "loss"), Pointwise(DoubleNear(2e-5), std::vector(whole.begin() + 3, whole.end())));
  EXPECT_EQ(contents_of(scratch / "log.jsonl"), log);
  EXPECT_EQ(contents_of(scratch / "model/config.json"), config);

  EXPECT_TRUE(is_refusal(weft("train --resume-from run/step-00000003 --out run"), {"a new --out"}));
  EXPECT_TRUE(is_refusal(weft(rewind + " --skip-batches 1"), {"a new --out"}));
  EXPECT_TRUE(is_refusal(weft("train --resume-from run --out idle"), {"already at step 6", "--steps 7 or more"}));
  EXPECT_FALSE(is_folder(scratch / "idle"));
  remove_path(scratch / "run");
  EXPECT_THAT(weft(rewind + " --steps 7").out, HasSubstr("Resuming from step 6 in again"));
}

TEST_F(Branch, SkippedBatchesAreSkippedOnce) {
  // With a rate of 0, the loss of a step tells which batch it had.
  ASSERT_TRUE(ok(train("--lr 0 --steps 8 --keep-every 2 --out run")));
  const std::string branch = "train --resume-from run/step-00000002 --skip-batches 3 --out past --steps ";
  ASSERT_TRUE(ok(weft(branch + "3")));
  ASSERT_TRUE(ok(weft(branch + "5")));
  const std::vector<double> whole = logged("run", "loss");
  EXPECT_THAT(logged("past", "loss"), ElementsAre(whole[5], whole[6], whole[7]));
  EXPECT_THAT(logged("past", "step"), ElementsAre(3, 4, 5));
}

TEST_F(Branch, NewDataStartsAtItsBeginningAndOldDataGoesOn) {
  write_text("new.txt", "something else entirely. ", 900);
  ASSERT_TRUE(ok(train("--steps 4 --out run")));
  ASSERT_TRUE(ok(weft("train --resume-from run --data new.txt --steps 5 --out other")));
  EXPECT_EQ(attribute("other", "position"), "2");
  ASSERT_TRUE(ok(weft("train --resume-from run --seq 32 --steps 5 --out longer")));
  EXPECT_EQ(attribute("longer", "position"), "6");
  EXPECT_THAT(logged("longer", "tokens_seen"), ElementsAre(4 * 32 + 64));

  ASSERT_TRUE(ok(weft("train --resume-from run --data new.txt:1 text.txt:1 --steps 5 --out mixed")));
  ASSERT_TRUE(ok(weft("train --out mixed --steps 6")));
  EXPECT_EQ(attribute("mixed", "taken"),
            fmt::format("{} 2 {} 10", attribute("other", "data"), attribute("run", "data")));
}

TEST_F(Branch, ACheckpointServesAsAModelJustAsItsExportDoes) {
  ASSERT_TRUE(ok(train("--steps 3 --mesh dp=2 --out run --export model")));
  ASSERT_TRUE(ok(train("--steps 2 --model model --out from-export")));
  for (const std::string model : {"run", "run/step-00000003"}) {
    remove_path(scratch / "tuned");
    ASSERT_TRUE(ok(train("--steps 2 --out tuned --model " + model)));
    EXPECT_EQ(logged("tuned", "loss"), logged("from-export", "loss"));
  }
  remove_path(scratch / "run");
  EXPECT_TRUE(ok(train("--steps 3 --out tuned --model run/step-00000003")));
}

}  // namespace
}  // namespace weft::testing
