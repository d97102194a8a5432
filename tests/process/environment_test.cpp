#include "weft/launch/environment.h"

#include <gmock/gmock.h>

#include <map>

#include "tests/support/errors.h"
#include "weft/launch/connect.h"

namespace weft::detail::process {
namespace {

using testing::fails_with;
using ::testing::HasSubstr;
using ::testing::Not;
using Environment = std::map<std::string, std::string>;

std::optional<Assignment> assignment_in(const Environment& environment) {
  return read_assignment([&](const char* name) {
    const auto entry = environment.find(name);
    return entry == environment.end() ? nullptr : entry->second.c_str();
  });
}

Environment slurm_step(Environment changes = {}) {
  changes.insert({{"SLURM_PROCID", "7"},
                  {"SLURM_STEP_NUM_TASKS", "8"},
                  {"SLURM_LOCALID", "3"},
                  {"SLURM_STEP_NUM_NODES", "2"},
                  {"SLURM_STEP_NODELIST", "node[01-02]"},
                  {"SLURM_JOB_ID", "4242"},
                  {"SLURM_STEP_ID", "0"}});
  return changes;
}

TEST(Environment, ABatchScriptOrASingleSlurmTaskIsNotARank) {
  EXPECT_FALSE(assignment_in({}));
  EXPECT_FALSE(assignment_in({{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "8"}}));
  EXPECT_FALSE(assignment_in(slurm_step({{"SLURM_PROCID", "0"}, {"SLURM_STEP_NUM_TASKS", "1"}})));
}

TEST(Environment, TheOnlyProcessOfAnyLauncherIsNotARank) {
  EXPECT_FALSE(assignment_in({{"RANK", "0"}, {"WORLD_SIZE", "1"}}));
  EXPECT_FALSE(assignment_in({{"OMPI_COMM_WORLD_RANK", "0"}, {"OMPI_COMM_WORLD_SIZE", "1"}}));
  EXPECT_FALSE(assignment_in({{"PMI_RANK", "0"}, {"PMI_SIZE", "1"}}));
}

TEST(Environment, ACommandInSlurmsInteractiveShellIsNotARankButAStepStartedThereIs) {
  const auto with_terminal = [](const char* rank, const std::string& task) {
    return assignment_in(slurm_step({{"SLURM_PTY_PORT", "4000"}, {"SLURM_PROCID", rank}, {"SLURM_TASK_PID", task}}));
  };
  EXPECT_FALSE(with_terminal("0", std::to_string(getpgrp() + 1)));
  EXPECT_FALSE(with_terminal("0", ""));
  EXPECT_TRUE(with_terminal("0", std::to_string(getpgrp())));
  EXPECT_TRUE(with_terminal("1", std::to_string(getpgrp() + 1)));
}

TEST(Environment, AHostTakesTheFirstOfSeveralInterfacesThatItHas) {
  for (const char* list : {"lo,lo", "eth99, lo,"}) {
    EXPECT_EQ(Address::of_interface(assignment_in(slurm_step({{"GLOO_SOCKET_IFNAME", list}}))->interfaces).host(),
              "127.0.0.1");
  }
}

TEST(Environment, SlurmRanksMeetOnTheFirstNodeAtAPortOfTheirStep) {
  const Assignment assignment = *assignment_in(slurm_step());
  EXPECT_EQ(assignment.rank, 7);
  EXPECT_EQ(assignment.world_size, 8);
  EXPECT_FALSE(assignment.one_host);
  EXPECT_EQ(assignment.master_host, "node01");
  EXPECT_EQ(assignment.master_port, assignment_in(slurm_step({{"SLURM_PROCID", "0"}}))->master_port);
  EXPECT_NE(assignment.master_port, assignment_in(slurm_step({{"SLURM_STEP_ID", "1"}}))->master_port);
  EXPECT_EQ(assignment_in(slurm_step({{"MASTER_PORT", "1234"}}))->master_port, 1234);
  EXPECT_EQ(assignment_in(slurm_step({{"PMI_RANK", "7"}, {"PMI_SIZE", "8"}}))->master_host, "node01");
}

TEST(Environment, SlurmNodeListsAreExpanded) {
  for (const auto& [list, first] : Environment{{"a-1,b", "a-1"},
                                               {"gpu[07-09,12]-ib,cpu1", "gpu07-ib"},
                                               {"r[1,3]n[10-12]", "r1n10"},
                                               {"login,node[1-4]", "login"}}) {
    EXPECT_EQ(assignment_in(slurm_step({{"SLURM_STEP_NODELIST", list}}))->master_host, first);
  }
}

TEST(Environment, ARankThatSeesOneGpuTakesIt) {
  EXPECT_EQ(assignment_in(slurm_step())->gpu(1, 0), 0);
  EXPECT_EQ(assignment_in(slurm_step())->gpu(4, 0), 3);
}

TEST(Environment, TheInnermostLauncherCounts) {
  Environment environment = slurm_step({{"SLURM_PROCID", "0"},
                                        {"OMPI_COMM_WORLD_RANK", "1"},
                                        {"OMPI_COMM_WORLD_SIZE", "2"},
                                        {"OMPI_COMM_WORLD_LOCAL_SIZE", "2"}});
  EXPECT_EQ(assignment_in(environment)->rank, 1);
  EXPECT_EQ(assignment_in(environment)->world_size, 2);
  environment.insert({{"RANK", "2"}, {"WORLD_SIZE", "3"}, {"MASTER_ADDR", "localhost"}});
  EXPECT_EQ(assignment_in(environment)->rank, 2);
}

TEST(Environment, MpichIsRead) {
  const auto assignment =
      assignment_in({{"PMI_RANK", "1"}, {"PMI_SIZE", "2"}, {"MPI_LOCALRANKID", "1"}, {"MPI_LOCALNRANKS", "2"}});
  EXPECT_EQ(assignment->rank, 1);
  EXPECT_TRUE(assignment->one_host);
}

TEST(Environment, OneHostStaysOnLoopbackWhateverTheMasterIsCalled) {
  for (const char* master : {"127.0.0.1", " 127.0.0.1", "localhost", "::1", "[::1]", "no such host"}) {
    const auto assignment = assignment_in({{"RANK", "0"},
                                           {"WORLD_SIZE", "2"},
                                           {"LOCAL_WORLD_SIZE", "2"},
                                           {"MASTER_ADDR", master},
                                           {"MASTER_PORT", "77"}});
    EXPECT_TRUE(assignment->store_address().is_on_this_host_only()) << master;
    EXPECT_EQ(assignment->store_address().port(), 77);
  }
}

TEST(Environment, BadVariablesAreNamed) {
  EXPECT_TRUE(fails_with({"RANK", "\"2\"", "0 to 1"}, [] { assignment_in({{"RANK", "2"}, {"WORLD_SIZE", "2"}}); }));
  EXPECT_TRUE(fails_with({"WORLD_SIZE", "4x"}, [] { assignment_in({{"RANK", "0"}, {"WORLD_SIZE", "4x"}}); }));
  EXPECT_TRUE(fails_with({"MASTER_PORT", "70000"}, [] { assignment_in(slurm_step({{"MASTER_PORT", "70000"}})); }));
  EXPECT_TRUE(fails_with({"MASTER_ADDR", "WEFT_RENDEZVOUS_DIR"}, [] {
    assignment_in({{"OMPI_COMM_WORLD_RANK", "0"}, {"OMPI_COMM_WORLD_SIZE", "4"}, {"OMPI_COMM_WORLD_LOCAL_SIZE", "2"}});
  }));
  EXPECT_TRUE(fails_with({"\"eth99\"", "GLOO_SOCKET_IFNAME", "lo"}, [] { Address::of_interface({"eth99"}); }));
}

TEST(Layout, ListsHostsAndWarnsOnlyIfTpCrossesThem) {
  const std::vector<Member> members{{"a", "1"}, {"a", "1"}, {"b", "2"}, {"b", "2"}};
  const std::string good = describe_layout({{"dp", 2}, {"tp", 2}}, members);
  EXPECT_THAT(good, HasSubstr("ranks 0-1 on a (1); ranks 2-3 on b (2)."));
  EXPECT_THAT(good, Not(HasSubstr("warning")));
  EXPECT_THAT(describe_layout({{"tp", 4}}, members), HasSubstr("tp crosses hosts"));
  EXPECT_THAT(describe_layout({{"tp", 2}, {"dp", 2}}, members), HasSubstr("tp crosses hosts"));
}

}  // namespace
}  // namespace weft::detail::process
