// Attention that rotates q and k in their own memory.

#include "tests/parallel/llama_run.h"
#include "tests/support/devices.h"

namespace weft::testing {
namespace {

WEFT_DEVICE_SUITE(RopeInPlace);

LlamaRun one_layer() {
  LlamaRun run{.batch = 2};
  run.config.layers = 1;
  return run;
}

int64_t rotations(LlamaRank& rank) {
  const Program& program = rank.trainer.segments(rank.batch(0))[0].executable->program();
  return std::ranges::count_if(program, [](const Instruction& step) { return step.action.name.starts_with("rotate"); });
}

TEST_P(RopeInPlace, ALlamaOnCudaRotatesItsJointProjectionOnceEachWay) {
  for (const char* axis : {"dp", "tp"}) {
    on_mesh({{axis, 2}}, [](const DeviceMesh& mesh) {
      LlamaRank rank(one_layer(), mesh);
      EXPECT_EQ(rotations(rank), GetParam().device == DeviceKind::cuda ? 2 : 0);
    });
  }
}

TEST_P(RopeInPlace, HoldsUnderEachKindOfRecomputeAndWithGatheredKeys) {
  if (GetParam().linear != LinearKernels::cublas) GTEST_SKIP() << "one back end that rotates in place is enough";
  for (const Recompute recompute : {Recompute::cheap, Recompute::block}) {
    LlamaRun run = one_layer();
    run.plan.recompute = recompute;
    for (const bool qk_norm : {false, true}) {
      run.config.qk_norm = qk_norm;
      expect_same_as_one_device(train(run, {{"dp", 1}}, launch_options()), run);
    }
    run.config.kv_heads = 1;  // Each rank projects its own tokens' keys, and gathers the others'.
    expect_same_as_one_device(train(run, {{"tp", 2}}, launch_options()), run);
  }
}

TEST_P(RopeInPlace, LeavesAloneTheKeysThatAHookKeeps) {
  on_mesh({{"dp", 1}}, [](const DeviceMesh& mesh) {
    LlamaRank rank(one_layer(), mesh);
    DTensor kept;
    Floats values;
    rank.model.layers[0].self_attn.k_proj.add_hook([&](const DTensor& x, const Module::Forward& forward) {
      kept = forward(x)[0];
      values = whole(kept);
      return Module::Outputs{kept};
    });
    rank.model(rank.batch(0).tokens);
    EXPECT_EQ(whole(kept), values);
  });
}

TEST_P(RopeInPlace, ChangesNoTensorThatIsNotGivenUpOrIsGivenTwice) {
  on_mesh({{"x", 1}}, [](const DeviceMesh& mesh) {
    const Floats values = Draws(0).integers(24);
    const auto fresh = [&] { return spread(mesh, {6, 4}, values, {Replicate{}}); };
    const Rope rope(4, 100);
    AttentionSettings settings{.seq = 3, .head_dim = 4, .rope = &rope};
    const DTensor q = fresh(), k = fresh();
    const Floats expected = whole(attention(q, k, fresh(), settings));
    EXPECT_EQ(whole(q), values);
    EXPECT_EQ(whole(k), values);

    settings.in_place = true;
    EXPECT_EQ(whole(attention(fresh(), fresh(), fresh(), settings)), expected);
    EXPECT_EQ(whole(attention(q, q, fresh(), settings)), expected);
    EXPECT_EQ(whole(attention(fresh(), k, k, settings)), expected);
  });
}

}  // namespace
}  // namespace weft::testing
