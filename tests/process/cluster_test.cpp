// `weft train` under what a cluster gives it.

#include "tests/process/jobs.h"
#include "weft/mesh/patience.h"

namespace weft::detail::process {
namespace {

using ::testing::Not;

class Cluster : public JobTest {
 protected:
  /// Two tasks of a Slurm step. Nothing ends one when the other fails.
  static Ending srun(const std::string& command) {
    return run(R"(export SLURM_JOB_ID=$$ SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=1
        for rank in 0 1; do (export SLURM_PROCID=$rank; {}; echo status $?) & done; wait)",
               command);
  }

  static bool has_mpirun() { return run("mpirun --version | grep -q 'Open MPI'").status == 0; }

  const std::string mpirun = "mpirun --allow-run-as-root --oversubscribe -n 2 ";
  const std::string train = fmt::format(
      "weft train --data {} --model {} --device cpu --seq 4 --batch 2 --steps 1 "
      "--mesh dp=2 --timeout 60 --out {}/run ",
      scratch.write("data0.txt", "0123456789 0123456789"),
      scratch.write("model.json", R"({"model_type": "llama", "vocab_size": 256, "hidden_size": 8,
          "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2})"),
      folder);
};

TEST_F(Cluster, AProcessThatIsAloneRunsItsRanksAsThreads) {
  for (const char* variables : {"RANK=0 WORLD_SIZE=1", "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4 SLURM_PTY_PORT=4000"}) {
    const Ending ending = run("{} worker dp=2 30 sum", variables);
    EXPECT_EQ(ending.count("of 2 has 3"), 2) << ending;
  }
}

TEST_F(Cluster, AWaitForRanksSaysForWhomAndWhy) {
  const auto alone = [](int rank) {
    return Shell("RANK={} WORLD_SIZE=3 MASTER_ADDR=127.0.0.1 MASTER_PORT={} worker dp=3 5 sum", rank, free_port());
  };
  Shell first = alone(0), second = alone(1);
  EXPECT_THAT(first.finish().output, HasSubstr("for ranks 1-2 to start, since RANK and WORLD_SIZE make this"));
  EXPECT_THAT(second.finish().output, ::testing::ContainsRegex("for rank 0 to start.*can't reach the store at 127"));
}

TEST(Waiting, EachWarningTakesTwiceAsLongAsTheLast) {
  Patience patience(10);
  std::vector<int> warned;
  for (int waited = 0; waited < 50; ++waited) {
    if (patience.runs_out(Seconds(waited))) warned.push_back(waited);
  }
  EXPECT_THAT(warned, ::testing::ElementsAre(10, 20, 40));
}

TEST_F(Cluster, ARefusalOnAnyRankEndsThemAllAndIsPrintedOnce) {
  const std::pair<std::string, const char*> cases[] = {
      {"--validation missing.txt", "missing.txt"},
      {fmt::format("--validation {}/data$SLURM_PROCID.txt", folder), "data1.txt"},
      {"$([ $SLURM_PROCID = 0 ] && echo --stpes 1)", "no option --stpes"},
      {"--mesh dp=4", "needs 4"},
      {"--seed $SLURM_PROCID", "ranks disagree"}};
  for (const auto& [options, phrase] : cases) {
    const Ending ending = srun(train + options);
    EXPECT_EQ(ending.count(phrase), 1) << ending;
    EXPECT_EQ(ending.count("status 1\n") + ending.count("status 2\n"), 2) << ending;
  }
  const Ending ending = run("weft launch --nproc-per-node 2 -- {} --validation missing.txt", train);
  EXPECT_EQ(ending.count("missing.txt"), 1) << ending;
}

TEST_F(Cluster, UnderMpirunTheLogIsPlainAndSaysThatOnlyPeriodicSavesCount) {
  if (!has_mpirun()) GTEST_SKIP() << "Open MPI's mpirun is not on the path";
  const Ending ending = run("TERM=xterm GLOO_SOCKET_IFNAME=lo,lo {}{}", mpirun, train);
  EXPECT_EQ(ending.status, 0) << ending;
  EXPECT_THAT(ending.output, HasSubstr("\nstep 1/1"));
  EXPECT_THAT(ending.output, Not(HasSubstr("\x1b")));
  EXPECT_EQ(ending.count("only periodic saves count"), 1) << ending;
  EXPECT_EQ(run("{}{} --validation missing.txt", mpirun, train).count("missing.txt"), 1);
}

TEST_F(Cluster, ASaveDoesNotWaitForNfsToForgetThatAReceiptWasAbsent) {
#ifdef WEFT_NFS_CACHE
  const Ending ending = srun(fmt::format("LD_PRELOAD={} {}", WEFT_NFS_CACHE, train));
  EXPECT_EQ(ending.count("status 0"), 2) << ending;
  EXPECT_THAT(ending.output, HasSubstr("Step 1 is saved"));
#else
  GTEST_SKIP() << "a sanitizer's library must be the first to be loaded";
#endif
}

}  // namespace
}  // namespace weft::detail::process
