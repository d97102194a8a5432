#include "tests/parallel/llama_run.h"
#include "tests/support/devices.h"

namespace weft::testing {
namespace {

WEFT_DEVICE_SUITE(AnyMesh);

TEST_P(AnyMesh, RandomModelsMeshesAndOptionsMatchOneDevice) {
  for_each_draw(GetParam().device == DeviceKind::cpu, [](const MeshShape& mesh, const LlamaRun& run) {
    expect_same_as_one_device(train(run, mesh, launch_options()), run);
  });
}

TEST(AnyHeads, NineHeadsAndThreeKvHeadsAreBalancedOverFourRanks) {
  LlamaRun run;
  run.config.heads = 9;
  run.config.kv_heads = 3;
  expect_same_as_one_device(train(run, {{"tp", 4}}), run);
  launch({{"tp", 4}}, {.device = DeviceKind::cpu}, [&](const DeviceMesh& mesh) {
    const LlamaRank rank(run, mesh);
    const Range rows = rank.model.layers[0].self_attn.q_proj.weight.master().local_range(0);
    EXPECT_EQ(rows.size() / run.config.head_dim, mesh.rank() == 0 ? 3 : 2);
  });
}

}  // namespace
}  // namespace weft::testing
