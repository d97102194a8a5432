#include <deque>

#include "tests/process/jobs.h"

namespace weft::detail::process {
namespace {

class JobFailure : public JobTest {
 protected:
  /// Runs ranks with no launcher to end them, so that each must by itself; rank 0 has the store. Each line of output
  /// begins with its rank. `culprit` is killed once the others have ended.
  static Shell start_ranks(int size, const std::string& arguments, int culprit = -1) {
    return Shell(R"(export WORLD_SIZE={0} MASTER_ADDR=127.0.0.1 MASTER_PORT={1}
        for rank in $(seq 0 {2}); do
          export RANK=$rank
          if [ $rank = {3} ]; then worker {4} >/dev/null 2>&1 & culprit=$!; continue; fi
          (worker {4} 2>&1; echo status $?) | sed "s/^/$rank: /" & others="$others $!"
        done
        wait $others; [ -z "$culprit" ] || kill -9 $culprit 2>/dev/null)",
                 size, free_port(), size - 1, culprit, arguments);
  }

  static void expect_on_all(int ranks, const Ending& ending, std::initializer_list<const char*> phrases) {
    EXPECT_EQ(ending.count(": status 1\n"), ranks) << ending;
    for (const char* phrase : phrases) EXPECT_EQ(ending.count(phrase), ranks) << phrase << " in " << ending;
  }
};

TEST_F(JobFailure, CollectivesThatDifferNameBothSides) {
  expect_on_all(2, start_ranks(2, "dp=2 60 sum-fewer 1").finish(),
                {"rank 0 started all_reduce of 8 f32", "rank 1 started all_reduce of 6 f32"});
  expect_on_all(3, start_ranks(3, "dp=3 60 sum-bf16 2").finish(),
                {"started all_reduce of 8 f32", "rank 2 started all_reduce of 8 bf16"});
}

TEST_F(JobFailure, DifferencesShowBeforeTheFirstStep) {
  expect_on_all(2, start_ranks(2, "$(echo dp=2 tp=2 | cut -d' ' -f$((RANK + 1))) 60 train").finish(),
                {"the mesh: rank 0 has `dp=2 on the CPU`, but rank 1 has `tp=2 on the CPU`"});
  expect_on_all(2, start_ranks(2, "dp=2 60 another-model 1").finish(),
                {"disagree about the model: rank 0 has `", "but rank 1 has `layers.2."});
  expect_on_all(2, start_ranks(2, "dp=2 60 other-units 1").finish(),
                {"disagree about the collectives over dp=2: rank 0 has `all_gather", "but rank 1 has `all_gather"});
  expect_on_all(2, start_ranks(2, "dp=4 60 train").finish(), {"started 2 processes, but mesh \"dp=4\" needs 4"});
}

TEST_F(JobFailure, AnExceptionOnOneRankEndsAllWithItsMessage) {
  const Ending ending = start_ranks(4, "dp=2,tp=2 60 train 2 false").finish();
  expect_on_all(4, ending, {"sabotaged"});
  EXPECT_EQ(ending.count("rank 2 failed: "), 3) << ending;
}

TEST_F(JobFailure, ARankThatReturnsEarlyIsNamed) {
  const Ending ending = start_ranks(2, "dp=2 600 sum 0 false").finish();
  expect_on_all(2, ending, {"rank 1 lost its connection to rank 0 in all_reduce"});
}

TEST_F(JobFailure, ARankThatNeverStartsIsNamed) {
  Shell without_store("RANK=1 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={} worker dp=2 1 sum", free_port());
  const Ending without_node =
      run("weft launch --nproc-per-node 1 --nnodes 3 --master-addr 127.0.0.1 --master-port {} -- "
          "worker dp=3 1 sum",
          free_port());
  EXPECT_THAT(without_store.finish().output, HasSubstr("rank 0 never arrived"));
  EXPECT_THAT(without_node.output, HasSubstr("ranks 1-2 of 3 never arrived"));
  EXPECT_EQ(without_node.status, 1);
}

TEST_F(JobFailure, AKilledOrPausedRankEndsTheOthersInTwiceTheTimeout) {
  const std::pair<const char*, int> cases[] = {{"KILL", 0}, {"KILL", 3}, {"STOP", 0}, {"STOP", 3}};
  std::deque<Shell> jobs;
  for (const auto& [signal, rank] : cases) {
    const auto arguments =
        fmt::format("dp=2,tp=2 5 train {0} 'touch {1}/{2}{0}; kill -{2} $PPID'", rank, folder, signal);
    jobs.push_back(start_ranks(4, arguments, rank));
  }
  for (const auto& [signal, rank] : cases) {
    const Ending ending = jobs.front().finish();
    jobs.pop_front();
    EXPECT_LT(seconds_since(fmt::format("{}{}", signal, rank)), 10) << signal;
    expect_on_all(3, ending, {fmt::format("rank {} died, stopped or became unreachable", rank).c_str(), "step 3"});
  }
}

TEST_F(JobFailure, TheLauncherEndsAPausedRank) {
  const Ending ending = run("weft launch --nproc-per-node 2 -- worker dp=2 3 train 0 'kill -STOP $PPID'");
  EXPECT_EQ(ending.status, 1);
  EXPECT_THAT(ending.output, HasSubstr("rank 1 timed out waiting for rank 0 in"));
  EXPECT_THAT(ending.output, ::testing::ContainsRegex("step 3: .* for \"(layers|lm_head)"));
}

}  // namespace
}  // namespace weft::detail::process
