#include <gtest/gtest.h>

#include "tests/cuda_host/machine.h"
#include "tests/nccl/over_nccl.h"
#include "tests/parallel/llama_run.h"
#include "tests/support/errors.h"

namespace weft::testing {
namespace {

void connect_two_ranks() {
  over_nccl({{"dp", 2}}, [](const DeviceMesh& /*mesh*/) {});
}

TEST(NcclSetup, AnOldLibraryIsRefusedUnlessThereIsOneGpu) {
  {
    const ScopedVariable version("WEFT_HOST_NCCL_VERSION", "22605");
    EXPECT_TRUE(fails_with({"2.27 or later", "2.26.5 was loaded", "LD_LIBRARY_PATH"}, connect_two_ranks));
    over_nccl({{"dp", 1}}, [](const DeviceMesh& /*mesh*/) {});
  }
  const ScopedVariable version("WEFT_HOST_NCCL_VERSION", "22703");
  connect_two_ranks();
}

TEST(NcclSetup, GraphRegistrationAndMixingAreOffUnlessTheUserSetsThem) {
  for (const char* name : {"NCCL_GRAPH_REGISTER", "NCCL_GRAPH_MIXING_SUPPORT"}) {
    for (const char* given : {static_cast<const char*>(nullptr), "1"}) {
      const ScopedVariable variable(name, given);
      connect_two_ranks();
      EXPECT_STREQ(std::getenv(name), given ? given : "0") << name;
    }
  }
}

TEST(NcclSetup, AsynchronousTpIsOffByDefault) {
  over_nccl({{"tp", 2}}, [](const DeviceMesh& mesh) {
    for (const AsyncTp when : {AsyncTp::automatic, AsyncTp::always}) {
      LlamaRank rank({.options = {.async_tp = when}, .batch = 64}, mesh);
      EXPECT_EQ(collectives(rank).find("all_to_all") != std::string::npos, when == AsyncTp::always);
    }
  });
}

/// Leaves `mebibytes` free on `gpu`, as another program might.
void leave_free(const DeviceMesh& mesh, int gpu, size_t mebibytes) {
  const size_t free = mesh.device().free_bytes();
  const auto lock = cuda_host::lock_machine();
  cuda_host::machine().gpus[gpu].foreign_bytes += free - (mebibytes << 20);
}

class GpuMemory : public ::testing::Test {
  void TearDown() override {
    for (auto& [index, gpu] : cuda_host::machine().gpus) gpu.foreign_bytes = 0;
  }
};

TEST_F(GpuMemory, TheFirstStepNeedsRoomForWorkspacesAndNccl) {
  over_nccl({{"dp", 2}}, [](const DeviceMesh& mesh) {
    LlamaRank rank({}, mesh);
    EXPECT_TRUE(rank.trainer.step(rank.batch(0)).updated);
    leave_free(mesh, mesh.rank(), 300);
    // This trainer has taken that memory already, so it needn't find room for it again.
    EXPECT_GT(rank.trainer.evaluate(rank.batch(1)).loss, 0);
    LlamaRank fresh({}, mesh);
    EXPECT_TRUE(fails_with({"out of memory", "needs 576"}, [&] { fresh.trainer.step(fresh.batch(0)); }));
  });
}

TEST_F(GpuMemory, FakeDevicesNeedNoRoomForNccl) {
  const EmulatedGpus one(1);
  launch({{"dp", 2}}, on_gpus(), [](const DeviceMesh& mesh) {
    if (mesh.rank() == 0) leave_free(mesh, 0, 300);
    LlamaRank rank({}, mesh);
    EXPECT_TRUE(rank.trainer.step(rank.batch(0)).updated);
  });
}

TEST_F(GpuMemory, WhatThePoolKeepsCountsAsFree) {
  over_nccl({{"dp", 1}}, [](const DeviceMesh& mesh) {
    const size_t before = mesh.device().free_bytes();
    mesh.device().allocate(1 << 20).reset();
    mesh.device().synchronize();
    EXPECT_EQ(cuda_host::machine().gpus[0].pooled_bytes, 1U << 20);
    EXPECT_EQ(mesh.device().free_bytes(), before);
  });
}

}  // namespace
}  // namespace weft::testing
