#include "weft/train/memory_check.h"

#include <filesystem>

#include "tests/analysis/workloads.h"
#include "tests/support/devices.h"
#include "tests/support/errors.h"
#include "tests/support/scratch.h"
#include "weft/train/io/file.h"

namespace weft::testing {

using namespace detail;

namespace {

WEFT_DEVICE_SUITE(OutOfMemory);

TEST_P(OutOfMemory, RanksThatShareADeviceOrAHostAddUp) {
  on_mesh({{"dp", 3}}, [&](const DeviceMesh& mesh) {
    const bool shared = GetParam().device == DeviceKind::cpu || gpu_count() < 3;
    const size_t most = mesh.device().free_bytes() / 10 * 7;
    EXPECT_FALSE(find_shortfall(mesh, mesh.rank() == 1 ? most : 0));
    const std::optional<MemoryShortfall> together = find_shortfall(mesh, most);
    ASSERT_EQ(together.has_value(), shared);
    EXPECT_TRUE(!shared || together->ranks == 3);

    const std::optional<MemoryShortfall> alone = find_shortfall(mesh, mesh.rank() == 2 ? size_t{1} << 60 : 0);
    ASSERT_TRUE(alone);
    EXPECT_EQ(alone->needed, size_t{1} << 60);
    EXPECT_EQ(alone->first_rank, shared ? 0 : 2);
  });
}

TEST_P(OutOfMemory, ATrainerReportsItsStateBeforeAllocatingAnyOfIt) {
  LlamaRun run;
  run.config.layers = 1;
  run.config.intermediate_size = int64_t{1} << 40;
  on_mesh({{"dp", 1}}, [&](const DeviceMesh& mesh) {
    // Three matrices of 12 columns, with a weight, a gradient and a momentum of 4 bytes for each element.
    EXPECT_TRUE(fails_with({"needs 432.0 TiB", "is free", "fully_shard"}, [&] { LlamaRank(run, mesh); }));
    EXPECT_LT(mesh.device().peak_bytes(), 4096U);
  });
}

TEST(OutOfMemoryOnCpu, TasksInGroupsOfTheirOwnAddUpUnderTheirJobsLimit) {
  // Ranks 0 and 1 are tasks of one job, and rank 2 is a task of another.
  const Scratch host;
  for (const std::string job : {"a", "b"}) {
    make_folder(host / ("sys/fs/cgroup/" + job));
    host.write("sys/fs/cgroup/" + job + "/memory.max", "3000");
  }
  launch({{"dp", 3}}, {.device = DeviceKind::cpu}, [&](const DeviceMesh& mesh) {
    const std::string view = std::to_string(mesh.rank());
    make_folder(host / (view + "/proc/self"));
    std::filesystem::create_directory_symlink(host / "sys", host / (view + "/sys"));
    host.write(view + "/proc/self/cgroup", fmt::format("0::/{}/task_{}\n", mesh.rank() < 2 ? "a" : "b", view));
    const std::vector<MemoryPool> pools = memory_pools(host / view);
    EXPECT_FALSE(find_shortfall(mesh, DeviceKind::cpu, 1500, pools));
    const std::optional<MemoryShortfall> shortfall = find_shortfall(mesh, DeviceKind::cpu, 1501, pools);
    ASSERT_TRUE(shortfall);
    EXPECT_EQ(shortfall->needed, 3002U);
    EXPECT_NE(describe(*shortfall, "it").find("job's limit"), std::string::npos);
  });
}

TEST(OutOfMemoryOnCpu, ATrainerReportsItsArenaBeforeTheStep) {
  LlamaRun run{.batch = 1 << 19, .seq = 4};
  run.config.hidden_size = 1;
  run.config.layers = 1;
  run.config.intermediate_size = 1 << 20;
  launch({{"dp", 2}}, {.device = DeviceKind::cpu}, [&](const DeviceMesh& mesh) {
    LlamaRank rank(run, mesh);
    const Batch batch = zero_batch(mesh, run.batch, run.seq);
    EXPECT_TRUE(fails_with({"TiB", "2 ranks", "micro-batch"}, [&] { rank.trainer.step(batch); }));
    rank.trainer.forget_programs();
    EXPECT_TRUE(rank.trainer.step(zero_batch(mesh, 2, 1)).updated);
  });
}

}  // namespace
}  // namespace weft::testing
