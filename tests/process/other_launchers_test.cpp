#include "tests/process/jobs.h"

namespace weft::detail::process {
namespace {

class Torchrun : public JobTest {
  void SetUp() override {
    if (run("command -v torchrun").status != 0) GTEST_SKIP() << "torchrun is not on the path";
  }
};

TEST_F(Torchrun, ARestartIgnoresTheKeysOfTheFailedAttempt) {
  const Ending ending = run(R"(torchrun --no-python --nproc-per-node 4 --max-restarts 1 --master-port {0} \
      sh -c 'exec worker dp=2,tp=2 60 train 1 "[ $TORCHELASTIC_RESTART_COUNT = 1 ]" >{1}/$RANK' && cat {1}/0)",
                            free_port(), folder);
  EXPECT_THAT(ending.output, HasSubstr("sabotaged"));
  expect_losses_of_threads(ending);
}

TEST_F(Torchrun, TwoAgentsGiveTheLossesOfThreads) {
  expect_losses_of_threads(run(R"(agent() {{
      torchrun --no-python --nnodes=2 --nproc-per-node 2 --rdzv_backend=c10d --rdzv_id=7 --rdzv_endpoint=127.0.0.1:{} \
        --local-addr 127.0.0.1 worker dp=2,tp=2 60 train; }}
      agent & agent && wait $!)",
                               free_port()));
}

using OtherLaunchers = JobTest;

TEST_F(OtherLaunchers, OpenMpiNeedsNoPort) {
  if (run("mpirun --version | grep -q 'Open MPI'").status != 0) GTEST_SKIP() << "Open MPI's mpirun is not on the path";
  expect_losses_of_threads(run("mpirun --allow-run-as-root --oversubscribe -n 4 worker dp=2,tp=2 60 train"));
}

TEST_F(OtherLaunchers, SlurmsVariablesAreEnough) {
  expect_losses_of_threads(run(R"(export SLURM_JOB_ID=$$ SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NUM_NODES=2 \
      SLURM_STEP_NODELIST='127.0.0.[1-2]'
      for rank in 1 2 3 0; do SLURM_PROCID=$rank SLURM_LOCALID=$((rank % 2)) worker dp=2,tp=2 60 train & done; wait $!)"));
}

TEST_F(OtherLaunchers, ASharedFolderIsEnoughAndIsLeftEmpty) {
  expect_losses_of_threads(run(R"(export WEFT_RENDEZVOUS_DIR={} WORLD_SIZE=4 GLOO_SOCKET_IFNAME=lo
      for rank in 1 2 3 0; do RANK=$rank worker dp=2,tp=2 60 train & done; wait $!)",
                               folder));
  EXPECT_TRUE(std::filesystem::is_empty(folder));
}

TEST_F(OtherLaunchers, AProgramMayLaunchAgainAndAgain) {
  const Ending ending = run(R"(weft launch --nproc-per-node 3 -- worker dp=3 60 sum-thrice
      export WORLD_SIZE=3 LOCAL_WORLD_SIZE=3; for rank in 0 1 2; do RANK=$rank worker dp=3 60 sum-thrice & done; wait)");
  EXPECT_EQ(ending.count("of 3 has 6"), 18) << ending;
}

}  // namespace
}  // namespace weft::detail::process
