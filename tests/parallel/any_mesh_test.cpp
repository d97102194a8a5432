#include <cstdlib>

#include "tests/parallel/llama_run.h"
#include "tests/support/devices.h"
#include "weft/runtime/error.h"

namespace weft::testing {
namespace {

WEFT_DEVICE_SUITE(AnyMesh);

MeshShape draw_mesh(Draws& draws, int most_ranks) {
  MeshShape shape;
  for (const char* axis : {"tp", "dp", "pp", "replicate"}) {
    if (draws.one_in(3) && !shape.empty()) continue;
    const int size = draws.between(1, std::min(most_ranks, 4));
    shape.insert(shape.begin() + draws.between(0, static_cast<int>(shape.size())), {axis, size});
    most_ranks /= size;
  }
  return shape;
}

LlamaRun draw_run(Draws& draws, const MeshShape& mesh) {
  const auto stages = std::ranges::find(mesh, "pp", &MeshAxis::name);
  LlamaRun run{.batch = draws.between(1, 7), .seq = draws.between(1, 7), .steps = draws.between(1, 2)};
  LlamaConfig& config = run.config;
  config.vocab_size = draws.between(2, 23);
  config.hidden_size = draws.between(5, 13);
  config.intermediate_size = draws.between(1, 17);
  config.layers = (stages == mesh.end() ? 1 : stages->size) + draws.between(0, 1);
  config.kv_heads = draws.between(1, 4);
  config.heads = config.kv_heads * draws.between(1, 3);
  config.head_dim = 2 * draws.between(2, 4);
  for (bool* flag :
       {&config.tie_embeddings, &config.qkv_bias, &config.output_bias, &config.mlp_bias, &config.qk_norm}) {
    *flag = draws.one_in(2);
  }
  if (draws.one_in(4)) config.windows.assign(config.layers, draws.between(1, 4));
  if (draws.one_in(4)) config.padding_token = 1;
  const char* frozen[] = {"embed_tokens.*", "layers.0.**", "**.k_proj.*", "**.*norm.weight"};
  if (draws.one_in(3)) run.frozen = frozen[draws.between(0, 3)];
  run.plan = {.recompute = static_cast<Recompute>(draws.between(0, 2)),
              .reshard_after_forward = !draws.one_in(3),
              .schedule = static_cast<PipelineSchedule>(draws.between(0, 1))};
  run.options.micro_batch = draws.between(0, 3);
  run.options.reduce_every_micro_batch = draws.one_in(2);
  run.options.async_tp = draws.one_in(2) ? AsyncTp::always : AsyncTp::never;
  return run;
}

// For a longer search: WEFT_TEST_DRAWS=1000 bin/parallel_test --gtest_filter='AnyMesh.Random*/cpu'
TEST_P(AnyMesh, RandomModelsMeshesAndOptionsMatchOneDevice) {
  const bool on_cpu = GetParam().device == DeviceKind::cpu;
  const char* asked = std::getenv("WEFT_TEST_DRAWS");
  const int count = asked ? std::stoi(asked) : on_cpu ? 24 : 3;
  for (int seed = 0; seed < count && !HasFailure(); ++seed) {
    Draws draws(seed);
    const MeshShape mesh = draw_mesh(draws, on_cpu ? 12 : 4);
    const LlamaRun run = draw_run(draws, mesh);
    SCOPED_TRACE(fmt::format("seed {} on {}", seed, to_string(mesh)));
    expect_same_as_one_device(train(run, mesh, launch_options()), run);
  }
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
