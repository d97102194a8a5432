#include "weft/runtime/host.h"

#include <gtest/gtest.h>

#include <filesystem>
#include <map>

#include "tests/support/scratch.h"

namespace weft::testing {

using namespace detail;

namespace {

constexpr size_t kFree = 8000 * 1024;

/// A made-up /proc and /sys, with kFree bytes of memory available.
struct FakeHost : Scratch {
  FakeHost(const std::string& groups, const std::map<std::string, std::string>& group_files) {
    add("proc/meminfo", "MemTotal: 9000 kB\nMemFree: 10 kB\nMemAvailable:   8000 kB\n");
    add("proc/self/cgroup", groups);
    for (const auto& [name, contents] : group_files) add("sys/fs/cgroup/" + name, contents);
  }

  void add(const std::string& name, const std::string& contents) const {
    std::filesystem::create_directories(std::filesystem::path(*this / name).parent_path());
    write(name, contents);
  }
};

TEST(Host, GroupsWithoutLimitsTakeNothingAway) {
  const FakeHost host("1:cpu:/\n0::/job\n", {{"job/cpu.max", "max 100000\n"},
                                             {"job/memory.max", "max\n"},
                                             {"cpu/cpu.cfs_quota_us", "-1\n"},
                                             {"cpu/cpu.cfs_period_us", "100000\n"}});
  EXPECT_EQ(available_memory(host.path()), kFree);
  EXPECT_EQ(available_cores(host.path()), available_cores(host / "nowhere"));
}

TEST(Host, AnAncestorGroupsLimitsHoldAndItsCachedFilesCountAsFree) {
  const FakeHost host("0::/pod/job\n", {{"pod/cpu.max", "50000 100000\n"},
                                        {"pod/job/memory.max", "max\n"},
                                        {"pod/memory.max", "5000\n"},
                                        {"pod/memory.current", "4000\n"},
                                        {"pod/memory.stat", "anon 3700\ninactive_file 200\nactive_file 100\n"}});
  EXPECT_EQ(available_memory(host.path()), 1300U);
  EXPECT_EQ(available_cores(host.path()), 1);
}

TEST(Host, VersionOneGroupsHoldWhereAContainerSeesOnlyItsOwn) {
  const FakeHost host("4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n",
                      {{"cpu,cpuacct/cpu.cfs_quota_us", "100000\n"},
                       {"cpu,cpuacct/cpu.cfs_period_us", "100000\n"},
                       {"memory/memory.limit_in_bytes", "5000\n"},
                       {"memory/memory.usage_in_bytes", "1000\n"}});
  EXPECT_EQ(available_memory(host.path()), 4000U);
  EXPECT_EQ(available_cores(host.path()), 1);
}

}  // namespace
}  // namespace weft::testing
