#include <csignal>
#include <filesystem>

#include "tests/cli/runs.h"

namespace weft::testing {

using namespace detail;

namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::StartsWith;
using ::testing::UnorderedElementsAre;

using Outputs = Runs;

TEST_F(Outputs, AnExportIsReplacedOnlyByItsOwnRunOrOnRequest) {
  const auto weights = [&] { return contents_of(scratch / "tuned/model.safetensors"); };
  ASSERT_TRUE(ok(train("--steps 2 --out run --export tuned")));
  ASSERT_TRUE(ok(train("--steps 1 --out other")));
  std::filesystem::copy(scratch / "run", scratch / "copy", std::filesystem::copy_options::recursive);
  ASSERT_TRUE(ok(train("--steps 3 --out run")));
  const std::string tuned = weights();
  for (const char* options : {"--steps 0 --out rnu", "--steps 3", "--steps 2 --out other", "--steps 4 --out copy"}) {
    EXPECT_TRUE(is_refusal(train(fmt::format("--export tuned {}", options)), {"another run", "--overwrite"}))
        << options;
  }
  EXPECT_TRUE(is_refusal(weft("export other tuned"), {"another run", "--overwrite"}));
  EXPECT_TRUE(weights() == tuned);
  EXPECT_FALSE(is_folder(scratch / "rnu"));

  EXPECT_TRUE(ok(weft("export run tuned --dtype bf16")));
  EXPECT_TRUE(ok(weft("export other tuned --overwrite")));
  EXPECT_TRUE(ok(train("--steps 1 --export tuned --overwrite")));
  EXPECT_TRUE(ok(train("--steps 1 --export tuned")));  // With no folder, the same command is the same run.
}

// The limit, in blocks of 512 bytes, lies between the sizes of an export and of a checkpoint.
constexpr const char* kNoRoomToSave = "ulimit -f 80";

TEST_F(Outputs, AnExportIsNeverReplacedByAnEarlierStepOrByScoring) {
  const auto weights = [&] { return contents_of(scratch / "tuned/model.safetensors"); };
  ASSERT_TRUE(ok(train("--steps 1 --out run --export tuned")));
  const std::string first = weights();
  EXPECT_TRUE(ok(weft("train --out run --steps 0 --dtype bf16 --batch 48 --validation text.txt")));
  EXPECT_TRUE(ok(weft("train --out run --dtype bf16")));
  EXPECT_TRUE(weights() == first);

  ASSERT_TRUE(is_refusal(weft("train --out run --steps 3 --dtype f32", kNoRoomToSave), {"step 3 is not saved"}));
  const std::string only_copy = weights();
  ASSERT_FALSE(only_copy == first);
  EXPECT_TRUE(ok(weft("train --out run --steps 0 --batch 48 --validation text.txt --overwrite")));
  for (const char* command :
       {"train --out run --steps 0 --export tuned", "train --out run --steps 2", "export run tuned"})
    EXPECT_TRUE(is_refusal(weft(command), {"holds step 3 of this run", "--overwrite"})) << command;
  EXPECT_TRUE(weights() == only_copy);
  EXPECT_TRUE(ok(weft("export run tuned --overwrite")));
  EXPECT_TRUE(weights() == first);
}

TEST_F(Outputs, ARunWhoseOnlySaveFailedStillKnowsItsExport) {
  const std::string options = "--steps 2 --out run --export tuned";
  for (int again = 0; again < 2; ++again) ASSERT_TRUE(is_refusal(train(options, kNoRoomToSave), {"is not saved"}));
  EXPECT_TRUE(is_refusal(train(options + " --seed 1"), {"another run"}));
  EXPECT_TRUE(ok(weft("train --out run --steps 3")));
}

TEST_F(Outputs, AnExportReplacesTheUsersOwnFilesOnlyOnRequest) {
  make_folder(scratch / "tuned");
  scratch.write("tuned/tokenizer.json", "mine");
  ASSERT_TRUE(ok(train("--steps 1 --out run")));
  EXPECT_TRUE(is_refusal(train("--steps 1 --export tuned"), {"tokenizer.json", "--overwrite"}));
  EXPECT_TRUE(is_refusal(weft("export run tuned"), {"tokenizer.json", "--overwrite"}));
  EXPECT_EQ(contents_of(scratch / "tuned/tokenizer.json"), "mine");
  ASSERT_TRUE(ok(weft("export run tuned --overwrite")));
  EXPECT_TRUE(ok(weft("export run tuned")));
  scratch.write("tuned/tokenizer_config.json", "edited");
  EXPECT_TRUE(is_refusal(weft("export run tuned"), {"tokenizer_config.json"}));
}

TEST_F(Outputs, OneThatIsInTheWayOfAnotherIsRefusedBeforeTheFirstStep) {
  ASSERT_TRUE(ok(train("--steps 1 --out run")));
  const std::pair<const char*, const char*> cases[] = {
      {"--out new --export new/step-00000002", "--out and --export"},
      {"--out new --metrics new/blown-up-step-00000002/log", "--out and --metrics"},
      {"--out new --tensorboard new/metrics.jsonl/events", "--out and --tensorboard"},
      {"--export new --metrics new/config.json", "--export and --metrics"},
      {"--export new --trace new/model.safetensors", "--export and --trace"},
      {"--export new --out new/tokenizer.json", "--out and --export"},
      {"--metrics new --trace new/trace", "--metrics and --trace"},
      {"--out new --metrics run/metrics.jsonl --overwrite", "the log of the run in"},
      {"--export run/step-00000009", "a checkpoint's name"},
      {"--out dangling/run", "symbolic link to nowhere"}};
  std::filesystem::create_symlink("nowhere", scratch / "dangling");
  for (const auto& [options, cause] : cases) {
    const Outcome outcome = train(fmt::format("--steps 2 {}", options));
    EXPECT_TRUE(is_refusal(outcome, {cause})) << options;
    EXPECT_EQ(outcome.out, "");
  }
  EXPECT_THAT(list_folder(scratch.path()), UnorderedElementsAre("model.json", "text.txt", "dangling", "run"));
  EXPECT_THAT(logged("run", "step"), ElementsAre(1));
}

TEST_F(Outputs, NoneMayBeAnInputACheckpointOrAnotherOutput) {
  ASSERT_TRUE(ok(train("--steps 1 --out run")));
  EXPECT_TRUE(is_refusal(train("--out run/step-00000001"), {"--resume-from"}));
  EXPECT_TRUE(is_refusal(train("--out run/step-00000020/"), {"--resume-from"}));
  EXPECT_TRUE(is_refusal(train("--metrics run/step-00000001/log"), {"is a checkpoint"}));
  EXPECT_TRUE(is_refusal(train("--trace link", "ln -s text.txt link"), {"--trace would overwrite the --data"}));
  EXPECT_TRUE(is_refusal(train("--metrics a --trace ./a"), {"--metrics and --trace"}));
  EXPECT_TRUE(is_refusal(train("--out new --metrics new/weft-run.toml"), {"--out and --metrics"}));
  EXPECT_THAT(list_folder(scratch.path()), UnorderedElementsAre("model.json", "text.txt", "link", "run"));
  EXPECT_TRUE(ok(train("--steps 2 --out run --export run --tensorboard run --metrics run/metrics.jsonl")));
  EXPECT_THAT(logged("run", "step"), ElementsAre(1, 2));
}

TEST_F(Outputs, ASecondJobIsRefusedEachOfThem) {
  Command first(kTrain + std::string("--steps 1000000 --out run --export e --metrics m --trace t --tensorboard b"),
                in_scratch());
  wait_for_a_step("run");
  for (const char* options :
       {"--export e", "--metrics ./m", "--metrics run/metrics.jsonl", "--trace t", "--tensorboard b"}) {
    EXPECT_TRUE(is_refusal(train(fmt::format("--steps 1 --overwrite {}", options)), {"another job is using"}))
        << options;
  }
  first.signal(SIGKILL);
  first.wait();
  EXPECT_TRUE(ok(train("--steps 1 --export e --metrics m")));
}

TEST_F(Outputs, ALogOrATraceIsNeverLost) {
  ASSERT_TRUE(ok(train("--steps 3 --metrics log.jsonl --trace trace.json")));
  const std::string first = contents_of(scratch / "log.jsonl"), trace = contents_of(scratch / "trace.json");
  EXPECT_TRUE(is_refusal(train("--metrics log.jsonl --mesh pp=2 --cuts nowhere"), {}));
  EXPECT_TRUE(is_refusal(train("--metrics log.jsonl --trace model.json"), {}));
  ASSERT_TRUE(ok(train("--steps 0 --batch 48 --validation text.txt --metrics log.jsonl")));
  const std::string scored = contents_of(scratch / "log.jsonl");
  EXPECT_THAT(scored, StartsWith(first + R"({"step": 0, "validation_loss")"));

  ASSERT_TRUE(ok(train("--steps 1 --out run")));
  EXPECT_THAT(train("--steps 2 --out run --metrics log.jsonl --trace trace.json").out,
              HasSubstr("kept as log.1.jsonl"));
  EXPECT_EQ(contents_of(scratch / "log.1.jsonl"), scored);
  EXPECT_EQ(contents_of(scratch / "trace.1.json"), trace);
  EXPECT_THAT(metric(scratch / "log.jsonl", "step"), ElementsAre(2));

  ASSERT_TRUE(ok(train("--steps 1 --metrics log.jsonl --overwrite")));
  EXPECT_THAT(metric(scratch / "log.jsonl", "step"), ElementsAre(1));
  EXPECT_FALSE(is_file(scratch / "log.2.jsonl"));
}

TEST_F(Outputs, AFailingLogNeverStopsTraining) {
  const Outcome outcome = train("--steps 3 --out run --metrics /dev/full >/dev/full");
  EXPECT_TRUE(ok(outcome));
  EXPECT_THAT(outcome.err, StartsWith("warning: cannot write /dev/full: No space left"));
  EXPECT_EQ(std::ranges::count(outcome.err, '\n'), 1);
  EXPECT_THAT(saved("run"), ElementsAre(3));

  ASSERT_TRUE(ok(train("--steps 9 --metrics small", "ulimit -f 2")));
  EXPECT_TRUE(contents_of(scratch / "small").ends_with("}\n"));
}

TEST_F(Outputs, ClosedOrFullStandardStreamsAreNoticedAndSpoilNoFile) {
  ASSERT_TRUE(ok(train("--steps 2 --metrics log <&- >&- 2>&-")));
  EXPECT_THAT(metric(scratch / "log", "step"), ElementsAre(1, 2));
  for (const char* output : {">/dev/full", ">&-"}) {
    const Outcome outcome = weft(fmt::format("plan --model model.json --device cpu --json {}", output));
    EXPECT_EQ(outcome.status, 1);
    EXPECT_TRUE(is_refusal(outcome, {"cannot write"}));
  }
}

TEST_F(Outputs, ADiskThatIsTooSmallIsFoundBeforeTheFirstStep) {
  if (weft("--version", "unshare -rm mount -t tmpfs none . || exit").status != 0) {
    GTEST_SKIP() << "this system has no mount namespaces for users";
  }
  // A checkpoint takes 54 kB, and an export 18 kB.
  const auto on_a_disk_of = [&](int kibibytes, const std::string& options) {
    return weft(
        "", fmt::format("mkdir -p disk; exec unshare -rm sh -c 'mount -t tmpfs -o size={}k none disk; exec {} {}{}'",
                        kibibytes, program_path(), kTrain, options));
  };
  EXPECT_TRUE(is_refusal(on_a_disk_of(40, "--out disk/run --metrics log"), {"--out disk/run needs", "free"}));
  EXPECT_TRUE(is_refusal(on_a_disk_of(12, "--export disk/model --metrics log"), {"--export disk/model needs"}));
  EXPECT_TRUE(is_refusal(on_a_disk_of(100, "--out disk/run --steps 3 --save-every 1"), {"--out disk/run needs"}));
  EXPECT_FALSE(is_file(scratch / "log"));
  EXPECT_TRUE(ok(on_a_disk_of(100, "--out disk/run --steps 3")));
}

}  // namespace
}  // namespace weft::testing
