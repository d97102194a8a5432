#include <fmt/format.h>
#include <gmock/gmock.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <random>
#include <thread>

#include "tests/cli/command.h"
#include "weft/train/checkpoint/checkpoint.h"

namespace weft::testing {

using namespace detail;

namespace {

using namespace std::chrono_literals;
using ::testing::DoubleNear;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Pointwise;
using ::testing::UnorderedElementsAre;

/// Runs of one shuffled job, each with a folder and a metrics file of its own name.
class Resume : public ::testing::Test {
 protected:
  std::string job(const std::string& name, const std::string& options) const {
    return fmt::format("{0} --mesh dp=2 --warmup 2 --decay-steps 6 --out {1} --metrics {1}.jsonl {2}", train_fixture(),
                       scratch / name, options);
  }

  std::vector<double> logged(const std::string& name, const char* key) const {
    return metric(scratch / name + ".jsonl", key);
  }

  /// A manifest has the checksum of every weight and moment, and the position in the data.
  void expect_the_same_bits(const std::string& name, const std::string& other) const {
    const auto manifest = [&](const std::string& run) {
      return contents_of(open_checkpoint(scratch / run).folder() + "/manifest.json");
    };
    EXPECT_EQ(manifest(name), manifest(other));
    for (const char* key : {"step", "loss", "grad_norm", "lr"}) EXPECT_EQ(logged(name, key), logged(other, key)) << key;
  }

  void wait_for_a_step(const std::string& name) const {
    for (int tries = 0; logged(name, "step").empty() && tries < 6000; ++tries) std::this_thread::sleep_for(10ms);
  }

  Scratch scratch;
};

TEST_F(Resume, TheSameMeshGoesOnBitForBitEvenFromStepZero) {
  const std::string options = "--mesh dp=2,tp=2 --dtype bf16 --steps ";
  ASSERT_TRUE(succeeds(job("whole", options + "6")));
  for (const char* steps : {"0", "3", "6", "6"}) ASSERT_TRUE(succeeds(job("parts", options + steps)));
  expect_the_same_bits("parts", "whole");
  EXPECT_THAT(checkpoint_steps(scratch / "parts"), ElementsAre(6, 3));
}

TEST_F(Resume, AnyMeshGoesOnWithTheSameSamples) {
  ASSERT_TRUE(succeeds(job("whole", "--mesh dp=1 --steps 12")));
  for (const char* part : {"dp=2,tp=2 --steps 3", "dp=3 --steps 5", "pp=2,dp=2 --steps 7", "replicate=2,tp=3 --steps 8",
                           "pp=2,dp=2 --steps 10", "dp=1 --steps 12"}) {
    ASSERT_TRUE(succeeds(job("parts", "--mesh ") + part));
  }
  EXPECT_THAT(logged("parts", "loss"), Pointwise(DoubleNear(2e-5), logged("whole", "loss")));
}

TEST_F(Resume, ADamagedCheckpointIsPassedOverWithTheReason) {
  const std::string options = "--steps 4 --save-every 2";
  ASSERT_TRUE(succeeds(job("whole", options)));
  ASSERT_TRUE(succeeds(job("run", options)));
  ASSERT_EQ(truncate((scratch / "run/step-00000004/rank-00001.safetensors").c_str(), 100), 0);
  const Outcome outcome = Command(job("run", options)).wait();
  EXPECT_EQ(outcome.status, 0);
  EXPECT_THAT(outcome.err, HasSubstr("step-00000004/rank-00001.safetensors has 100 bytes"));
  EXPECT_THAT(outcome.out, HasSubstr("Resuming from step 2"));
  expect_the_same_bits("run", "whole");
}

TEST_F(Resume, AnotherModelOrDataSetIsRefusedAndNothingChanges) {
  ASSERT_TRUE(succeeds(job("run", "--steps 1")));
  EXPECT_TRUE(refuses(job("run", "--steps 2 --model tests/fixtures/qwen3"), {"another run", "config"}));
  EXPECT_TRUE(refuses(job("run", "--steps 2 --model tests/fixtures/llama/config.json"), {"other weights"}));
  EXPECT_TRUE(refuses(job("run", "--steps 2 --data tests/fixtures/tokens.bin"), {"other data"}));
  EXPECT_TRUE(refuses(job("run", "--steps 2 --seq 8"), {"seq was 16 and is now 8"}));
  EXPECT_THAT(checkpoint_steps(scratch / "run"), ElementsAre(1));
  EXPECT_THAT(logged("run", "step"), ElementsAre(1));
}

TEST_F(Resume, ASignalSavesAndASecondJobIsTurnedAway) {
  std::signal(SIGHUP, SIG_DFL);  // The tests may be under nohup.
  for (const int signal : {SIGTERM, SIGINT, SIGHUP, SIGUSR1, SIGUSR2, SIGXCPU}) {
    const std::string name = std::to_string(signal), endless = job(name, "--steps 1000000");
    Command first(endless);
    wait_for_a_step(name);
    EXPECT_TRUE(refuses(endless, {"another job is using"}));
    first.signal(signal);
    EXPECT_TRUE(is_refusal(first.wait(), {"stopped by a signal", "same command resumes"}));
    EXPECT_EQ(open_checkpoint(scratch / name).step(), std::ssize(logged(name, "step")));
  }
}

TEST_F(Resume, ARunUnderNohupOutlivesAHangUp) {
  Command command(job("run", "--steps 20"), "trap '' HUP");
  wait_for_a_step("run");
  command.signal(SIGHUP);
  EXPECT_EQ(command.wait().status, 0);
}

TEST_F(Resume, ASignalEndsARankThatWaitsForTheOthers) {
  const std::string meeting = scratch / "meeting";
  make_folder(meeting);
  Command command(job("run", "--steps 2 --timeout 20"),
                  "export RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 WEFT_RENDEZVOUS_DIR=" + meeting);
  for (int tries = 0; list_folder(meeting).empty() && tries < 2000; ++tries) std::this_thread::sleep_for(10ms);
  command.signal(SIGTERM);
  EXPECT_EQ(command.wait().status, 128 + SIGTERM);
}

TEST_F(Resume, AnEarlierLastStepIsRefusedAndChangedSettingsAreNoted) {
  ASSERT_TRUE(succeeds(job("run", "--steps 3 --weight-decay 0.25 --clip 2")));
  EXPECT_TRUE(refuses(job("run", "--steps 2"), {"already at step 3", "--steps 3 or more"}));
  EXPECT_TRUE(succeeds(job("run", "--steps 0 --validation tests/fixtures/tokens.bin")));
  const Outcome outcome = Command(job("run", "--steps 4 --weight-decay 0.5 --clip 3")).wait();
  EXPECT_THAT(outcome.out, HasSubstr("weight-decay was 0.25 and is now 0.5"));
  EXPECT_THAT(outcome.out, HasSubstr("clip was 2 and is now 3"));
}

TEST_F(Resume, AFileSystemWithoutFlockStillKeepsASecondJobOut) {
  // The filter makes flock fail for this thread and its children alone.
  std::thread([&] {
    sock_filter rules[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                           BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_flock, 0, 1),
                           BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOSYS),
                           BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
    const sock_fprog filter{std::size(rules), rules};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) != 0)
      GTEST_SKIP() << "this system has no seccomp filters";
    const Command first(job("run", "--steps 1000000"));
    wait_for_a_step("run");
    EXPECT_TRUE(refuses(job("run", "--steps 1"), {"another job is using"}));
  }).join();
}

TEST_F(Resume, ARunSavesThoughTheReaderOfItsOutputHasGone) {
  Command command(job("run", "--steps 2"), fmt::format("mkfifo {0}; true <{0} & exec >{0}; wait", scratch / "pipe"));
  EXPECT_EQ(command.wait().status, 0);
  EXPECT_THAT(checkpoint_steps(scratch / "run"), ElementsAre(2));
}

TEST_F(Resume, AFailedWriteLeavesTheLastCheckpointWhole) {
  ASSERT_TRUE(succeeds(job("run", "--steps 1")));
  EXPECT_TRUE(is_refusal(Command(job("run", "--steps 9 --save-every 1 --keep 1"), "ulimit -f 20").wait(),
                         {"cannot write", ".safetensors"}));
  EXPECT_EQ(open_checkpoint(scratch / "run").step(), 1);
  EXPECT_TRUE(succeeds(job("run", "--steps 2")));
  EXPECT_THAT(list_folder(scratch / "run"),
              UnorderedElementsAre("weft-run.toml", "metrics.jsonl", "step-00000001", "step-00000002"));
}

// The moments of the kills differ from run to run, so --gtest_repeat tries more of them.
TEST_F(Resume, AKillAtAnyMomentEndsWithTheBitsOfTheUnbrokenRun) {
  const std::string options = "--steps 12 --save-every 1 --keep 1";
  const auto start = std::chrono::steady_clock::now();
  ASSERT_TRUE(succeeds(job("whole", options)));
  const auto duration = std::chrono::steady_clock::now() - start;
  std::random_device random;
  for (int kills = 0; kills < 4;) {
    remove_path(scratch / "run");
    Command doomed(job("run", options));
    std::this_thread::sleep_for(duration * std::uniform_real_distribution<>()(random));
    doomed.signal(SIGKILL);
    if (doomed.wait().status == 0) continue;
    ++kills;
    const Outcome restart = Command(job("run", options)).wait();
    ASSERT_EQ(restart.status, 0) << restart.err;
    EXPECT_EQ(restart.err, "");  // No half-written checkpoint was ever visible.
    expect_the_same_bits("run", "whole");
  }
}

TEST_F(Resume, ExportingACheckpointGivesWhatTheRunWouldHave) {
  std::filesystem::copy("tests/fixtures/qwen2", scratch / "model");
  scratch.write("model/tokenizer.json", "{\"a\": 1}");
  ASSERT_TRUE(succeeds(job("run", fmt::format("--steps 1 --dtype bf16 --mesh pp=2,dp=2,tp=2 --model {} --export {}",
                                              scratch / "model", scratch / "direct"))));
  remove_path(scratch / "model");
  ASSERT_TRUE(succeeds(fmt::format("export {} {}", scratch / "run", scratch / "later")));
  ASSERT_THAT(list_folder(scratch / "later"),
              UnorderedElementsAre("config.json", "expected.json", "generation_config.json", "model.safetensors",
                                   "tokenizer.json"));
  for (const std::string& name : list_folder(scratch / "later")) {
    EXPECT_TRUE(contents_of(scratch / "later/" + name) == contents_of(scratch / "direct/" + name)) << name;
  }
  EXPECT_TRUE(refuses(fmt::format("export {} {}", scratch / "later", scratch / "x"), {"holds no checkpoint"}));
}

// tests/fixtures/checkpoint-v1 is never made again: it stands for the checkpoints that users hold.
TEST_F(Resume, ACheckpointOfVersionOneGoesOnAsItsRunDid) {
  const std::string fixture = "tests/fixtures/checkpoint-v1";
  std::filesystem::copy(fixture, scratch / "run", std::filesystem::copy_options::recursive);
  ASSERT_TRUE(succeeds(
      job("run", fmt::format("--model {}/step-00000002/config.json --steps 6 --lr 0.05 --mesh dp=3", fixture))));
  const std::vector<double> whole = metric(fixture + "/metrics.jsonl", "loss");
  EXPECT_THAT(logged("run", "loss"), Pointwise(DoubleNear(2e-5), std::vector(whole.begin() + 2, whole.end())));
}

}  // namespace
}  // namespace weft::testing
