#include "weft/nn/lora.h"

#include "tests/parallel/llama_run.h"
#include "tests/support/devices.h"
#include "tests/support/errors.h"
#include "weft/dtensor/check_op.h"
#include "weft/fsdp/fully_shard.h"
#include "weft/nn/materialize.h"
#include "weft/tp/parallelize.h"

namespace weft::testing {
namespace {

WEFT_DEVICE_SUITE(Lora);

TEST_P(Lora, AnAdapterActsAsItsProductAddedToTheWeight) {
  on_mesh({{"one", 1}}, [](const DeviceMesh& mesh) {
    Draws draws(1);
    const auto leaf = [&](const Shape& shape) {
      return spread(mesh, shape, draws.integers(product(shape)), {Replicate{}}).detach(true);
    };
    // Three projections, of which the second has no adapter and the others differ in rank and scale.
    const std::vector<DTensor> in{leaf({2, 3, 5}), leaf({4, 5}), leaf({3, 5}), leaf({6, 5}), leaf({2, 5}),
                                  leaf({4, 2}),    leaf({1, 5}), leaf({6, 1}), leaf({4})};
    const std::vector<DTensor> weighting{leaf({2, 3, 4}), leaf({2, 3, 3}), leaf({2, 3, 6})};
    const auto outcome = [&](const std::function<std::vector<DTensor>(const std::vector<DTensor>&)>& function) {
      std::vector<DTensor> leaves;
      leaves.reserve(in.size());
      for (const DTensor& input : in) leaves.push_back(input.detach(true));
      const std::vector<DTensor> y = function(leaves);
      (sum(y[0] * weighting[0]) + sum(y[1] * weighting[1]) + sum(y[2] * weighting[2])).backward();
      std::vector<Floats> values{whole(y[0]), whole(y[1]), whole(y[2])};
      for (const DTensor& input : leaves) values.push_back(whole(input.grad()));
      return values;
    };
    const auto adapted = [](const std::vector<DTensor>& t) {
      return linear(t[0],
                    std::vector<LinearWeights>{{t[1], t[8], {t[4], t[5], 0.5}}, {t[2]}, {t[3], {}, {t[6], t[7], 3}}});
    };
    const auto merged = [](const std::vector<DTensor>& t) {
      return std::vector{linear(t[0], t[1] + matmul(t[5], t[4]) * 0.5F, t[8]), linear(t[0], t[2]),
                         linear(t[0], t[3] + matmul(t[7], t[6]) * 3)};
    };
    EXPECT_EQ(outcome(adapted), outcome(merged));
  });
}

TEST(LoraOp, HoldsInAnyLayoutAlsoWithAnOutputUnused) {
  const auto first_of_two = [](const std::vector<DTensor>& t) {
    const LinearWeights projection{t[1], {}, {t[2], t[3], 1.5}};
    return std::vector{linear(t[0], std::vector{projection, projection})[0]};
  };
  check_op(first_of_two, {{.shape = {5, 4}}, {.shape = {3, 4}}, {.shape = {2, 4}}, {.shape = {3, 2}}},
           {.most_cases = 24, .launch = {.device = DeviceKind::cpu}});
}

TEST_P(Lora, MatchesOneDeviceUnderFsdpAndAsynchronousTensorParallel) {
  LlamaRun run{.plan = {.recompute = Recompute::cheap},
               .options = {.async_tp = AsyncTp::always},
               .batch = 3,
               .seq = 5,
               .adapted = {"**"}};
  run.config.layers = 1;
  const Outcome outcome = train(run, {{"dp", 2}, {"tp", 2}}, launch_options());
  EXPECT_NE(outcome.state.at("momentum/layers.0.self_attn.k_proj.lora_A")[0], 0);
  EXPECT_FALSE(outcome.state.contains("momentum/layers.0.self_attn.k_proj.weight"));
  expect_same_as_one_device(outcome, run);
}

TEST(LoraOnCpu, MatchesOneDeviceInAPipelineWithATiedHead) {
  LlamaRun run{.plan = {.recompute = Recompute::block}, .steps = 2, .adapted = {"layers.**"}};
  run.config.tie_embeddings = true;
  expect_same_as_one_device(train(run, {{"pp", 2}, {"dp", 2}}), run);
}

/// How often each instruction of the middle block appears in a step.
std::map<std::string, int> middle_block_counts(const LlamaRun& run, const DeviceMesh& mesh) {
  LlamaRank rank(run, mesh);
  std::map<std::string, int> counts;
  for (const Instruction& instruction : rank.trainer.segments(rank.batch(0))[0].executable->program()) {
    if (instruction.context.scope.starts_with("layers.1.") && instruction.phase != Instruction::Phase::wait)
      ++counts[instruction.action.name];
  }
  return counts;
}

TEST(LoraOnCpu, KeepsTheJointProductsAndAddsNoCollectiveOfActivations) {
  launch({{"dp", 2}, {"tp", 2}}, {.device = DeviceKind::cpu}, [](const DeviceMesh& mesh) {
    LlamaRun run;
    run.config.intermediate_size = 16;
    auto whole_model = middle_block_counts(run, mesh);
    run.adapted = {"layers.**"};
    auto adapted = middle_block_counts(run, mesh);
    for (const char* name : {"linear", "linear.grad_input", "lora_a", "lora_a.grad_input", "lora_a.grad_weight"}) {
      EXPECT_EQ(adapted[name], 4) << name;
    }
    EXPECT_EQ(adapted["linear.grad_weight"], 0);
    EXPECT_GT(whole_model["all_gather(tp)"], 0);
    for (const char* name : {"all_gather(tp)", "reduce_scatter(tp)", "all_reduce(tp)"}) {
      EXPECT_EQ(adapted[name], whole_model[name]) << name;
    }
  });
}

TEST_P(Lora, AFrozenWeightIsHeldOnceInTheComputeTypeAndANewAdapterChangesNothing) {
  on_mesh({{"tp", 2}}, [](const DeviceMesh& mesh) {
    Linear plain(8, 6), adapted(8, 6);
    for (Linear* layer : {&plain, &adapted}) parallelize_module(*layer, mesh, {{"", ColwiseParallel{}}});
    add_lora(adapted, {""}, {.rank = 2});
    for (Linear* layer : {&plain, &adapted}) materialize(*layer, mesh, {.dtype = DType::bf16});

    EXPECT_EQ(adapted.weight.master().dtype(), DType::bf16);
    EXPECT_EQ(adapted.weight.master().to_local().data(), adapted.weight.value().to_local().data());
    EXPECT_EQ(adapted.lora_b.master().dtype(), DType::f32);
    EXPECT_EQ(adapted.lora_b.master().placement("tp"), Placement{Shard{0}});
    const DTensor x = spread(mesh, {2, 8}, counting(16), {Replicate{}}, DType::bf16);
    EXPECT_EQ(whole(adapted(x)), whole(plain(x)));

    EXPECT_EQ(base_state(adapted).size(), 1U);
    EXPECT_EQ(adapter_state(adapted).size(), 2U);
    EXPECT_FALSE(without_frozen(adapted, adapted.state_dict()).contains("weight"));
  });
}

TEST(LoraOnCpu, AnAdapterIsDrawnEvenIfTheBaseIsToBeLoaded) {
  launch({{"one", 1}}, {.device = DeviceKind::cpu}, [](const DeviceMesh& mesh) {
    Linear layer(4, 2);
    add_lora(layer, {"**"});
    materialize(layer, mesh, {.initialize = false});
    EXPECT_EQ(whole(layer.weight.master()), Floats(8));
    EXPECT_NE(whole(layer.lora_a.master())[0], 0);
  });
}

TEST(LoraOnCpu, MistakesAreNamed) {
  launch({{"dp", 2}}, {.device = DeviceKind::cpu}, [](const DeviceMesh& mesh) {
    Llama model(small_llama());
    EXPECT_TRUE(fails_with({"\"norm\"", "layers.0.mlp.up_proj"}, [&] { add_lora(model, {"norm"}); }));
    EXPECT_TRUE(fails_with({"rank"}, [&] { add_lora(model, {"lm_head"}, {.rank = 0}); }));
    add_lora(model, {"lm_head"});
    EXPECT_TRUE(fails_with({"lm_head", "already"}, [&] { add_lora(model, {"lm_head"}); }));
    fully_shard(model, mesh);
    EXPECT_TRUE(fails_with({"up_proj", "before fully_shard"}, [&] { add_lora(model, {"**.up_proj"}); }));
  });
}

}  // namespace
}  // namespace weft::testing
