#include "tests/process/jobs.h"

namespace weft::detail::process {
namespace {

/// Two network namespaces joined by a cable. The first has a bridge too, listed before its real interface, and neither
/// host's name resolves.
class TwoHosts : public JobTest {
 protected:
  void SetUp() override {
    const Ending ending = run(R"(set -e; a={}; b={}; ip netns add $a; ip netns add $b
        ip -n $a link add docker0 type bridge; ip -n $a address add 172.17.0.1/16 dev docker0
        ip -n $a link add eth0 type veth peer name eno1 netns $b
        ip -n $a address add 10.77.0.1/24 dev eth0; ip -n $b address add 10.77.0.2/24 dev eno1
        for link in lo docker0 eth0; do ip -n $a link set $link up; done
        for link in lo eno1; do ip -n $b link set $link up; done)",
                              hosts_[0], hosts_[1]);
    if (ending.status != 0) GTEST_SKIP() << "can't make network namespaces, which takes root and iproute2: " << ending;
  }
  ~TwoHosts() override { run("ip netns delete {}; ip netns delete {}", hosts_[0], hosts_[1]); }

  Shell on_host(int host, const std::string& command) const {
    return Shell(R"(ip netns exec {} unshare --uts sh -c 'hostname nameless{} && exec env "$@"' sh {})", hosts_[host],
                 host, command);
  }

  Shell launch_on(int host, const std::string& command) const {
    return on_host(host,
                   fmt::format("weft launch --nproc-per-node 2 --nnodes 2 --node-rank {} --master-addr 10.77.0.1 -- {}",
                               host, command));
  }

  /// On a host for which the name "master" is `address`.
  Shell with_master_at(int host, const char* address, const std::string& command) const {
    const std::string names = scratch.write(fmt::format("hosts{}", host), fmt::format("{} master\n", address));
    return on_host(host, fmt::format(R"(unshare --mount sh -c 'mount --bind {} /etc/hosts && exec env "$@"' sh {})",
                                     names, command));
  }

  static std::string slurm_task(int rank) {
    return fmt::format(
        "SLURM_JOB_ID=1 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=master,other "
        "SLURM_PROCID={} worker dp=2 30 sum",
        rank);
  }

 private:
  const std::string hosts_[2] = {"weft-" + unique_name(), "weft-" + unique_name()};
};

TEST_F(TwoHosts, GiveTheLossesOfThreadsOverTheInterfacesThatRouteToTheMaster) {
  const std::string command = "worker dp=2,tp=2 60 train 0 'ss -Hltn'";
  Shell second = launch_on(1, command);
  const Ending first = launch_on(0, command).finish();
  expect_losses_of_threads(first);
  EXPECT_EQ(second.finish().status, 0);
  EXPECT_THAT(first.output, HasSubstr("ranks 0-1 on nameless0 (10.77.0.1); ranks 2-3 on nameless1 (10.77.0.2)."));
  EXPECT_EQ(first.count("tp crosses hosts"), 0) << first;
  EXPECT_EQ(first.count("LISTEN"), 1) << first;
  EXPECT_EQ(first.count(" 10.77.0.1:29500 "), 1) << first;
}

TEST_F(TwoHosts, OneAloneNeedsNoNameThatResolves) {
  const Ending ending =
      on_host(0, "weft launch --nproc-per-node 2 --master-addr nameless0 -- worker dp=2 60 sum").finish();
  EXPECT_EQ(ending.count("of 2 has 3"), 2) << ending;
}

TEST_F(TwoHosts, AWrongInterfaceOrMasterIsAPromptError) {
  const std::string command = "env GLOO_SOCKET_IFNAME=eno1 worker dp=4 600 sum";
  Shell that_has_it = launch_on(1, command);
  for (const Ending& ending : {launch_on(0, command).finish(), that_has_it.finish()}) {
    EXPECT_THAT(ending.output, HasSubstr("\"eno1\" with an address; set GLOO_SOCKET_IFNAME to one of: docker0, eth0"));
  }
  EXPECT_THAT(on_host(1, "weft launch --nproc-per-node 1 --nnodes 2 --master-addr 10.77.0.1 -- true").finish().output,
              HasSubstr("must be one of the first host's"));
}

TEST_F(TwoHosts, AMasterWhoseNameIsLoopbackListensOnItsOnlyAddress) {
  const auto launcher = [](int rank) {
    return fmt::format(
        "weft launch --nproc-per-node 1 --nnodes 2 --node-rank {} --master-addr master -- worker dp=2 30 sum", rank);
  };
  for (const auto command : {slurm_task, +launcher}) {
    Shell other = with_master_at(0, "10.77.0.2", command(1));
    const Ending master = with_master_at(1, "127.0.1.1", command(0)).finish();
    EXPECT_EQ(master.count("of 2 has 3"), 1) << master;
    EXPECT_EQ(other.finish().status, 0);
  }
}

TEST_F(TwoHosts, AMasterWhoseNameIsLoopbackAsksWhichOfSeveralAddresses) {
  ASSERT_EQ(on_host(1, "ip address add 10.78.0.2/24 dev eno1").finish().status, 0);
  EXPECT_THAT(with_master_at(1, "127.0.1.1", slurm_task(0)).finish().output,
              HasSubstr("--master-addr to the numeric address that they can (10.77.0.2 or 10.78.0.2)."));
}

TEST_F(TwoHosts, ACutLinkEndsBothInTwiceTheTimeout) {
  const std::string command = fmt::format("worker dp=2,tp=2 5 train 0 'touch {}/cut; ip link set eth0 down'", folder);
  Shell second = launch_on(1, command);
  const Ending endings[] = {launch_on(0, command).finish(), second.finish()};
  EXPECT_LT(seconds_since("cut"), 10);
  for (const Ending& ending : endings) {
    EXPECT_EQ(ending.status, 1) << ending;
    EXPECT_THAT(ending.output, HasSubstr("step 3"));
    EXPECT_THAT(ending.output, HasSubstr("timed out waiting for rank"));
  }
  EXPECT_THAT(endings[0].output, HasSubstr("ranks 2-3 died, stopped or became unreachable"));
}

}  // namespace
}  // namespace weft::detail::process
