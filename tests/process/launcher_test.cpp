#include "tests/process/jobs.h"

namespace weft::detail::process {
namespace {

using Launcher = JobTest;

TEST_F(Launcher, TwoJobsAtOnceGiveTheLossesOfThreads) {
  Shell one("weft launch --nproc-per-node 4 -- worker dp=2,tp=2 60 train");
  const Ending other = run("weft launch --nproc-per-node 4 -- worker dp=2,tp=2 60 train");
  expect_losses_of_threads(one.finish());
  expect_losses_of_threads(other);
  EXPECT_EQ(other.count("ranks 0-3 on"), 1) << other;
}

TEST_F(Launcher, ATrainingStepAllocatesNothing) {
  const Ending ending = run("weft launch --nproc-per-node 4 -- worker dp=2,tp=2 60 allocations");
  EXPECT_EQ(ending.count("the steps made 0 allocations"), 4) << ending;
}

constexpr const char* kTrain =
    "weft train --model tests/fixtures/llama --data tests/fixtures/tokens.bin --device cpu --batch 4 --seq 16 --steps "
    "6";

TEST_F(Launcher, TrainingGivesTheSameModelAsThreads) {
  const Ending ending = run(R"(set -e; {0} --mesh dp=2,tp=2 --out {1}/a --export {1}/threads
      weft launch --nproc-per-node 4 -- {0} --mesh dp=2,tp=2 --out {1}/b --export {1}/processes
      cmp {1}/threads/model.safetensors {1}/processes/model.safetensors)",
                            kTrain, folder);
  EXPECT_EQ(ending.status, 0) << ending;
}

TEST_F(Launcher, TrainingWithOtherOptionsOnOneRankNamesBoth) {
  const Ending ending = run("weft launch --nproc-per-node 2 -- sh -c 'exec {} --mesh dp=2 --seed $RANK'", kTrain);
  EXPECT_EQ(ending.status, 1);
  EXPECT_THAT(ending.output, ::testing::ContainsRegex("rank 0 has `.*seed.*0.*`, but rank 1 has `.*seed.*1.*`"));
}

TEST_F(Launcher, TagsWholeLinesAndKeepsStreamsAndArgumentsApart) {
  const Ending ending = run(R"(weft launch --nproc-per-node 2 -- sh -c '
      printf "$RANK/$WORLD_SIZE "; sleep 0.05; echo "$LOCAL_RANK $1"; printf "no newline" >&2' sh '[--a,  $b]' 2>{0}/errors
      sed 's/^/stderr: /' {0}/errors)",
                            folder);
  EXPECT_THAT(ending.output, HasSubstr("[rank 0] 0/2 0 [--a,  $b]\n"));
  EXPECT_THAT(ending.output, HasSubstr("[rank 1] 1/2 1 [--a,  $b]\n"));
  EXPECT_THAT(ending.output, HasSubstr("stderr: [rank 1] no newline\n"));
}

TEST_F(Launcher, LeavesTheJsonOfRankZeroUntagged) {
  const Ending ending = run(R"(weft launch --nproc-per-node 2 -- sh -c 'echo "{{\"rank\": $RANK}}"')");
  EXPECT_THAT(ending.output, ::testing::AllOf(HasSubstr("[rank 1] {\"rank\": 1}\n"), HasSubstr("{\"rank\": 0}\n"),
                                              ::testing::Not(HasSubstr("[rank 0]"))));
}

TEST_F(Launcher, ReportsTheFirstFailureAndLeavesNoOrphans) {
  // An orphan would hold descriptor 3, and with it this script's output, open until the test timed out.
  const Ending ending = run(R"(weft launch --nproc-per-node 3 -- sh -c '
      trap "" TERM; sleep 1000 & if [ $RANK = 1 ]; then echo out of cheese >&2; exit 7; fi; wait' 3>&1)");
  EXPECT_EQ(ending.status, 7);
  EXPECT_THAT(ending.output, HasSubstr("failed because rank 1 exited with status 7: out of cheese\n"));
}

TEST_F(Launcher, RanksEndWithAKilledLauncher) {
  EXPECT_EQ(
      run("exec weft launch --nproc-per-node 2 -- sh -c '[ $RANK = 0 ] || kill -9 $PPID; exec sleep 1000' 3>&1").status,
      128 + SIGKILL);
}

TEST_F(Launcher, PassesSignalsOnAndThenDoesNotRestart) {
  const Ending ending = run(R"(weft launch --nproc-per-node 1 --max-restarts 2 -- sh -c '
      trap "echo USR1; kill -TERM $PPID" USR1; trap "echo TERM; exit 3" TERM; kill -USR1 $PPID
      while :; do sleep 0.05; done')");
  EXPECT_EQ(ending.status, 3);
  EXPECT_EQ(ending.count("] USR1\n"), 1) << ending;
  EXPECT_EQ(ending.count("] TERM\n"), 1) << ending;
}

TEST_F(Launcher, AProgramUnderAShellScriptHasTimeToObeySigterm) {
  scratch.write("program", "trap 'sleep 0.3; echo saved; exit' TERM; kill -TERM $1; while :; do sleep 0.05; done");
  const Ending ending = run("weft launch --nproc-per-node 1 -- sh -c 'sh {}/program $PPID; echo over'", folder);
  EXPECT_EQ(ending.count("] saved\n"), 1) << ending;
}

TEST_F(Launcher, ARepeatedHangUpLeavesAProgramTimeToSave) {
  scratch.write("program",
                "trap 'kill -HUP $1; sleep 0.3; echo saved; exit' HUP; kill -HUP $1; while :; do sleep 0.05; done");
  const Ending ending =
      run("env --default-signal=HUP weft launch --nproc-per-node 1 -- sh -c 'sh {}/program $PPID; echo over'", folder);
  EXPECT_EQ(ending.count("] saved\n"), 1) << ending;
}

TEST_F(Launcher, RanksThatIgnoreASignalAreKilledAtTheTimeoutOrASecondSignal) {
  for (const auto& [timeout, reaction] : {std::pair{"1", ""}, {"600", "kill -TERM $PPID"}}) {
    const Ending ending = run(R"(weft launch --nproc-per-node 1 --timeout {} -- sh -c '
        trap "{}" TERM; kill -TERM $PPID; sleep 20; sleep 5; echo survived')",
                              timeout, reaction);
    EXPECT_EQ(ending.status, 1) << ending;
    EXPECT_EQ(ending.count("] survived"), 0) << ending;
  }
}

TEST_F(Launcher, RanksHaveTimeToStopOnceTheReaderOfTheOutputHasGone) {
  run(R"(weft launch --nproc-per-node 1 -- sh -c '
      trap "echo saving; sleep 0.3; touch {}/saved; exit" TERM; while :; do echo step; sleep 0.05; done' 2>&1 | true)",
      folder);
  EXPECT_TRUE(std::filesystem::exists(scratch / "saved"));
}

TEST_F(Launcher, RestartsAllNodesTogetherUpToTheLimit) {
  const auto two_nodes = [](int failures) {
    const std::string node = fmt::format(
        "weft launch --nproc-per-node 1 --nnodes 2 --master-addr localhost --master-port {} --max-restarts 2 "
        "--node-rank $node -- worker dp=2 60 train 1 '[ $TORCHELASTIC_RESTART_COUNT -ge {} ]'",
        free_port(), failures);
    return Shell("for node in 0 1; do ({}; echo status $?) & done; wait", node);
  };
  Shell recovering = two_nodes(2);
  const Ending hopeless = two_nodes(3).finish(), recovered = recovering.finish();
  EXPECT_EQ(recovered.count("restart 2 of 2"), 2) << recovered;
  EXPECT_EQ(recovered.count("\nstatus 0"), 2) << recovered;
  EXPECT_EQ(hopeless.count("\nstatus 1"), 2) << hopeless;
  EXPECT_EQ(hopeless.count("timed out") + recovered.count("timed out"), 0) << hopeless;
}

TEST_F(Launcher, AcceptsEveryWayToSayLoopback) {
  for (const char* master : {"127.0.0.1", "::1", "localhost", " 127.0.0.1"}) {
    if (master[0] == ':' && !std::filesystem::exists("/proc/net/if_inet6")) continue;
    const Ending ending = run(R"(for node in 0 1; do
        weft launch --nproc-per-node 1 --nnodes 2 --node-rank $node --master-addr '{}' --master-port {} -- \
          worker dp=2 20 sum & done; wait)",
                              master, free_port());
    EXPECT_EQ(ending.count("of 2 has 3"), 2) << ending;
  }
}

TEST_F(Launcher, OneHostListensOnLoopbackOnly) {
  if (run("command -v ss").status != 0) GTEST_SKIP() << "no ss: install iproute2";
  const Ending ending = run(R"(weft launch --nproc-per-node 2 --master-addr $(hostname) -- worker dp=2 60 sum 0 '
      ss -Hltn "sport = :$MASTER_PORT" | tr -s " " | cut -d " " -f 4 | sed "s/^/listens on /"')");
  EXPECT_EQ(ending.count("listens on "), 1) << ending;
  EXPECT_EQ(ending.count("listens on 127.0.0.1:"), 1) << ending;
  EXPECT_THAT(ending.output, HasSubstr("(127.0.0.1)."));
}

TEST_F(Launcher, BadRequestsGetOneError) {
  const Descriptor taken = Address::loopback().listen();
  const std::pair<std::string, const char*> cases[] = {
      {fmt::format("--nproc-per-node 2 --master-port {} -- true", Address::of(taken).port()), "in use"},
      {"--nproc-per-node 2 -- no-such-program", "can't run \"no-such-program\""},
      {"--nproc-per-node 2 --nnodes 2 -- true", "needs --master-addr"},
      {"--nproc-per-node 2 --node-rank 1 -- true", "from 0 to 0"},
      {"--nproc-per-node 2 true", "after --"},
      {"--nproc-per-node 0 -- true", "--nproc-per-node"}};
  for (const auto& [arguments, message] : cases) {
    const Ending ending = run("weft launch {}", arguments);
    EXPECT_TRUE(ending.status >= 1 && ending.status <= 125) << ending;
    EXPECT_EQ(ending.count(message), 1) << ending;
  }
}

}  // namespace
}  // namespace weft::detail::process
