#include <unistd.h>

#include <csignal>
#include <filesystem>

#include "tests/cli/runs.h"
#include "weft/cli/run/health.h"

namespace weft::testing {

using namespace detail;

namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

class Saving : public Runs {
 protected:
  /// The folders that runs with no --out have made.
  std::vector<std::string> own_folders() const {
    std::vector<std::string> names = list_folder(scratch.path());
    std::erase_if(names, [](const std::string& name) { return !name.starts_with("weft-run-"); });
    return names;
  }
};

TEST_F(Saving, ACheckpointIsPrunedOnlyByThePolicyThatItWasSavedUnder) {
  ASSERT_TRUE(ok(train("--steps 3 --out run --save-every 1 --keep 0")));
  ASSERT_TRUE(ok(train("--steps 4 --out run")));
  ASSERT_TRUE(ok(train("--steps 13 --out run --keep 1 --save-every 2 --keep-every 5")));
  EXPECT_THAT(saved("run"), ElementsAre(13, 10, 5, 4, 3, 2, 1));
}

TEST_F(Saving, TheClockSavesAndARunWithNoFolderMakesOne) {
  for (const std::string& prefix : {std::string(), launcher()}) {
    Command run(prefix + kTrain + "--mesh dp=2 --steps 1000000 --save-every 0.05s", in_scratch());
    wait_until([&] { return !own_folders().empty() && !saved(own_folders()[0]).empty(); });
    ASSERT_EQ(own_folders().size(), 1U);
    const std::string folder = own_folders()[0];
    run.signal(SIGTERM);
    const Outcome outcome = run.wait();
    EXPECT_EQ(outcome.status, 75);
    EXPECT_THAT(outcome.err, HasSubstr("weft train --out " + folder));
    const int64_t steps = saved(folder)[0] + 1;
    ASSERT_TRUE(ok(weft(fmt::format("train --out {} --steps {}", folder, steps))));
    EXPECT_EQ(std::ssize(logged(folder, "step")), steps);
    remove_path(scratch / folder);
  }
  ASSERT_TRUE(ok(train("--steps 3")));
  ASSERT_TRUE(ok(train("--steps 3 --save-every 0.0001s --no-save")));
  EXPECT_THAT(own_folders(), IsEmpty());
}

TEST_F(Saving, AWarningFromTheSchedulerStopsALaunchedJobForGood) {
  Command run(fmt::format("launch --nproc-per-node 2 --max-restarts 3 -- {} {} --mesh dp=2 --steps 1000000 --out run",
                          program_path(), kTrain),
              in_scratch());
  wait_for_a_step("run");
  run.signal(SIGUSR1);
  EXPECT_EQ(run.wait().status, 75);
  EXPECT_THAT(saved("run"), ElementsAre(logged("run", "step").size()));
}

TEST_F(Saving, DataThatChangesStopsTheRunSaved) {
  const std::string text = contents_of(scratch / "text.txt");
  for (const bool cut : {false, true}) {
    const std::string name = cut ? "cut" : "edited";
    Command run((cut ? launcher() : "") + kTrain + "--mesh dp=2 --steps 1000000 --out " + name, in_scratch());
    wait_for_a_step(name);
    if (cut) {
      std::filesystem::resize_file(scratch / "text.txt", text.size() - 3);
    } else {
      std::fstream(scratch / "text.txt") << "T";
    }
    const Outcome outcome = run.wait();
    EXPECT_EQ(outcome.status, 1);
    EXPECT_THAT(outcome.err, HasSubstr(cut ? "text.txt was cut short" : "text.txt was changed"));
    EXPECT_THAT(saved(name), ElementsAre(logged(name, "step").size()));
    scratch.write("text.txt", text);
  }
}

TEST_F(Saving, ABadTokenOnOneRankStopsTheRunSavedAndABranchSkipsIt) {
  std::string tokens(size_t{1} << 26, '\0');  // So many that the check at the start reads only some.
  tokens[2 * 16'500 + 1] = 1;
  scratch.write("tokens.bin", tokens);
  const std::string options =
      "train --model model.json --data tokens.bin --token-bits 16 --no-shuffle --device cpu --threads 1 --mesh dp=2 ";
  ASSERT_TRUE(ok(weft(options + "--seq 16 --batch 2 --steps 0 --out start")));
  EXPECT_TRUE(is_refusal(weft("train --resume-from start --skip-batches 513 --steps 9 --out run"),
                         {"tokens.bin", "offset 16500", "Step 2 is saved"}));
  EXPECT_THAT(saved("run"), ElementsAre(2));
  EXPECT_TRUE(ok(weft("train --resume-from run/step-00000002 --skip-batches 1 --out past")));
  EXPECT_TRUE(
      is_refusal(weft("train --resume-from start --skip-batches 514 --steps 9"), {"weft train --out weft-run-"}));
}

TEST_F(Saving, AFailedSaveCancelsNeitherTrainingNorTheExport) {
  // The limit, in blocks of 512 bytes, lies between the sizes of the export and of a checkpoint.
  const Outcome outcome = train("--steps 4 --save-every 1 --out run --export model", "ulimit -f 80");
  EXPECT_TRUE(is_refusal(outcome, {"warning: a save failed", "step 4 is not saved", "File too large"}));
  EXPECT_TRUE(is_file(scratch / "model/model.safetensors"));
}

TEST_F(Saving, WeightsThatCannotBeExportedAreSaved) {
  make_folder(scratch / "model/model.safetensors.partial");
  EXPECT_TRUE(is_refusal(train("--steps 2 --mesh dp=2 --export model"), {"the export failed", "Step 2 is saved"}));
  ASSERT_EQ(own_folders().size(), 1U);
  EXPECT_TRUE(ok(weft(fmt::format("export {} other", own_folders()[0]))));
}

TEST_F(Saving, ABlowUpCostsNoGoodCheckpointAndIsNotExported) {
  ASSERT_TRUE(ok(train("--steps 60 --lr 0.03 --out good --keep 1")));
  for (const char* options : {"--lr 20 --steps 64", "--lr 1e10 --steps 64", "--lr 1e30 --steps 61"}) {
    remove_path(scratch / "run");
    std::filesystem::copy(scratch / "good", scratch / "run", std::filesystem::copy_options::recursive);
    EXPECT_TRUE(is_refusal(weft(fmt::format("train --out run --mesh dp=2 --save-every 1 --export model {}", options)),
                           {"blown up", "--resume-from run/step-00000060"}))
        << options;
    EXPECT_THAT(saved("run"), ElementsAre(60)) << options;
    EXPECT_FALSE(is_folder(scratch / "model")) << options;
  }
  EXPECT_TRUE(is_refusal(train("--steps 1 --lr 1e30 --export model"), {"blown up", "not exported"}));
  EXPECT_TRUE(ok(weft("train --out run --lr 0.01 --steps 62")));
}

StepResult step_with_loss(double loss) { return {.loss = loss, .count = 1, .updated = true}; }

TEST(Health, AnExplosionLastsUntilTheLossIsBackNearItsBest) {
  cli::Health health(256);
  for (const double loss : {2.0, 2.1, 6.0, 2.0}) health.observe(step_with_loss(loss));
  EXPECT_FALSE(health.has_exploded());
  EXPECT_EQ(health.judge(2.5), Standing::good);
  EXPECT_EQ(health.judge(3.5), Standing::doubtful);
  for (const double loss : {5.545, 12.0, std::nan("")}) EXPECT_EQ(health.judge(loss), Standing::blown_up) << loss;

  health.observe(step_with_loss(500));
  health = cli::Health(256, health.to_string());
  for (int step = 0; step < 50; ++step) health.observe(step_with_loss(3.5));
  EXPECT_TRUE(health.has_exploded());
  for (int step = 0; step < 50; ++step) health.observe(step_with_loss(2.2));
  EXPECT_FALSE(health.has_exploded());
}

TEST(Health, ABatchWithNoTargetsIsNeitherABadGradientNorAPerfectLoss) {
  cli::Health health(256);
  health.observe(step_with_loss(3));
  for (int step = 0; step < 50; ++step) health.observe({});
  EXPECT_EQ(health.bad_gradients(), 0);
  EXPECT_EQ(health.best(), 3);
  health.observe({.loss = 3, .count = 1, .grad_norm = NAN});
  EXPECT_EQ(health.bad_gradients(), 1);
}

}  // namespace
}  // namespace weft::testing
