#include "tests/parallel/llama_run.h"
#include "tests/support/devices.h"
#include "tests/support/errors.h"
#include "weft/fsdp/fully_shard.h"
#include "weft/fsdp/replicate.h"
#include "weft/nn/materialize.h"
#include "weft/tp/parallelize.h"

namespace weft::testing {

using namespace detail;

namespace {

WEFT_DEVICE_SUITE(Fsdp);

struct TwoHeads : Layer<TwoHeads> {
  Linear large{4, 10}, small{4, 2};
  TwoHeads() { register_modules({{"large", large}, {"small", small}}); }
  DTensor forward(const DTensor& x) const { return sum(large(x)) + sum(small(x)); }
};

TEST_P(Fsdp, ShapesAgreeWhereShardsAreEmptyAndAFrozenWeightHasNoState) {
  on_mesh({{"dp", 2}, {"tp", 2}}, [](const DeviceMesh& mesh) {
    TwoHeads model;
    model.small.freeze();
    parallelize_module(model, mesh["tp"], {{"*", ColwiseParallel{}}});
    fully_shard(model, mesh["dp"]);
    materialize(model, mesh);
    const Floats large = whole(model.large.weight.master()), small = whole(model.small.weight.master());
    EXPECT_EQ(model.large.weight.master().shape(), (Shape{10, 4}));
    EXPECT_EQ(model.small.weight.master().shape(), (Shape{2, 4}));
    EXPECT_EQ(model.small.weight.master().to_local().rows(), mesh["dp"].rank() == 0 ? 1 : 0);

    Optimizer optimizer(model, AdamW{});
    model(spread(mesh["dp"], {2, 4}, counting(8), {Shard{0}})).backward();
    EXPECT_FALSE(model.small.weight.grad());
    optimizer.step();
    EXPECT_NE(whole(model.large.weight.master()), large);
    EXPECT_EQ(whole(model.small.weight.master()), small);
    EXPECT_TRUE(optimizer.state_dict().contains("exp_avg/large.weight"));
    EXPECT_FALSE(optimizer.state_dict().contains("exp_avg/small.weight"));
  });
}

struct Tied : Layer<Tied> {
  Embedding embed{7, 4, {.deviation = 1}};
  Linear head{4, 7};
  Tied() {
    head.weight = embed.weight;
    register_modules({{"embed", embed}, {"head", head}});
  }
  DTensor forward(const DTensor& ids) const {
    const DTensor logits = head(embed(ids));
    return sum(logits * logits);
  }
};

TEST_P(Fsdp, ATiedWeightIsOneParameterInOneUnitOrTwo) {
  const auto gradient = [](int ranks, bool two_units) {
    Floats result;
    on_mesh({{"dp", ranks}}, [&](const DeviceMesh& mesh) {
      Tied model;
      if (two_units) {
        fully_shard(model.embed, mesh);
        fully_shard(model.head, mesh);
      }
      fully_shard(model, mesh);
      materialize(model, mesh);
      EXPECT_EQ(model.named_parameters().size(), 1U);
      const Tensor ids = Tensor::from_values(mesh.device(), {5}, std::vector{6, 0, 3, 6, 1});
      model(distribute_tensor(ids, mesh, {Shard{0}})).backward();
      const Floats values = whole(model.head.weight.grad());
      if (mesh.rank() == 0) result = values;
    });
    return result;
  };
  const Floats expected = gradient(1, false);
  EXPECT_EQ(std::ranges::count(expected, 0), 0);
  EXPECT_TRUE(close_to(gradient(2, false), expected, 1e-6));
  EXPECT_TRUE(close_to(gradient(2, true), expected, 1e-6));
}

struct Scale : Layer<Scale> {
  Parameter factor{{1}, {.mean = 2}};
  Scale() { register_parameters({{"factor", factor}}); }
  DTensor forward(const DTensor& x) const { return x * factor.value(); }
};

TEST_P(Fsdp, AParameterOfOneElementGetsItsGradientOnceAndAddsUpOverPasses) {
  for (const int ranks : {1, 2}) {
    on_mesh({{"dp", ranks}}, [](const DeviceMesh& mesh) {
      Scale model;
      fully_shard(model, mesh);
      materialize(model, mesh);
      const DTensor three = spread(mesh, {1}, {3}, {Replicate{}});
      const DTensor first = model(three), second = model(three);
      first.backward();
      EXPECT_EQ(model.factor.grad().item(), 3);
      second.backward();
      EXPECT_EQ(model.factor.grad().item(), 6);
    });
  }
}

struct Stack : Layer<Stack> {
  ModuleList<Linear> layers;
  Stack(int count, int in, int out) {
    for (int i = 0; i < count; ++i) layers.emplace_back(in, out);
    register_modules({{"layers", layers}});
  }
  DTensor forward(DTensor x) const {
    for (const Linear& layer : layers) x = layer(x);
    return x;
  }
};

TEST_P(Fsdp, FreshWeightsDependOnTheSeedAndTheNameButNotTheMesh) {
  const auto weights = [](const MeshShape& shape, uint64_t seed) {
    std::vector<Floats> result;
    on_mesh(shape, [&](const DeviceMesh& mesh) {
      Stack model(2, 6, 7);
      parallelize_module(model, mesh["tp"], {{"layers.0", ColwiseParallel{}}, {"layers.1", RowwiseParallel{}}});
      fully_shard(model, mesh["dp"]);
      materialize(model, mesh, {.seed = seed});
      const std::vector values{whole(model.layers[0].weight.master()), whole(model.layers[1].weight.master())};
      if (mesh.rank() == 0) result = values;
    });
    return result;
  };
  const auto expected = weights({{"dp", 1}, {"tp", 1}}, 5);
  EXPECT_NE(expected[0], expected[1]);
  EXPECT_NE(weights({{"dp", 1}, {"tp", 1}}, 6), expected);
  EXPECT_EQ(weights({{"dp", 3}, {"tp", 1}}, 5), expected);
  EXPECT_EQ(weights({{"dp", 2}, {"tp", 4}}, 5), expected);
}

TEST(FsdpMemory, FrozenBlocksAreReleasedAsBackwardPassesThem) {
  launch({{"dp", 2}}, {.device = DeviceKind::cpu}, [](const DeviceMesh& mesh) {
    constexpr size_t kBlockBytes = 64 * 64 * sizeof(float);
    Stack model(8, 64, 64);
    model.freeze();
    for (Linear& layer : model.layers) fully_shard(layer, mesh);
    materialize(model, mesh);
    const DTensor x = spread(mesh, {2, 64}, counting(128), {Shard{0}}).detach(true);
    EXPECT_LT(mesh.device().peak_bytes(), 5 * kBlockBytes) << "half of the model, never all of it";
    sum(model.layers[0](x)).backward();  // Grows the kernels' workspace.
    const size_t resting = mesh.device().allocated_bytes();
    sum(model(x)).backward();
    EXPECT_LT(mesh.device().peak_bytes() - resting, 2 * kBlockBytes);
    EXPECT_LT(mesh.device().allocated_bytes() - resting, kBlockBytes);
  });
}

TEST(FsdpMemory, StatePerRankFallsAsOneOverN) {
  const auto state_bytes = [](const MeshShape& shape) {
    double bytes = 0;
    launch(shape, {.device = DeviceKind::cpu}, [&](const DeviceMesh& mesh) {
      LlamaRun run{.options = {.dtype = DType::bf16}};
      run.config.hidden_size = run.config.intermediate_size = run.config.vocab_size = 128;
      const LlamaRank rank(run, mesh);
      if (mesh.rank() == 0) bytes = static_cast<double>(mesh.device().peak_bytes());
    });
    return bytes;
  };
  const double one = state_bytes({{"dp", 1}});
  EXPECT_NEAR(one / state_bytes({{"dp", 2}}), 2, 0.04);
  EXPECT_NEAR(one / state_bytes({{"dp", 8}}), 8, 0.16);
  EXPECT_NEAR(one / state_bytes({{"dp", 2}, {"tp", 2}}), 4, 0.08);
}

TEST(FsdpProgram, EachUnitIsPrefetchedAndReducedBehindItsNeighbourWithNoCopies) {
  launch({{"dp", 3}}, {.device = DeviceKind::cpu}, [](const DeviceMesh& mesh) {
    Stack model(3, 5, 5);
    for (Linear& layer : model.layers) fully_shard(layer, mesh);
    materialize(model, mesh);
    const DTensor x = spread(mesh, {3, 5}, counting(15), {Shard{0}});
    const Executable step(mesh.device(), mesh.device().recorder().record([&] { model(x).backward(x); }));
    EXPECT_EQ(to_string(step.program()),
              "all_gather(dp) in layers.0\n"
              "start all_gather(dp) in layers.1\n"
              "linear in layers.0\n"
              "wait all_gather(dp) in layers.1\n"
              "start all_gather(dp) in layers.2\n"
              "linear in layers.1\n"
              "copy\n"
              "wait all_gather(dp) in layers.2\n"
              "start all_gather(dp) in layers.1\n"
              "linear.grad_input in layers.2\n"
              "linear.grad_weight in layers.2\n"
              "start reduce_scatter(dp) in layers.2\n"
              "wait all_gather(dp) in layers.1\n"
              "linear.grad_input in layers.1\n"
              "linear.grad_weight in layers.1\n"
              "wait reduce_scatter(dp) in layers.2\n"
              "start reduce_scatter(dp) in layers.1\n"
              "linear.grad_weight in layers.0\n"
              "wait reduce_scatter(dp) in layers.1\n"
              "start reduce_scatter(dp) in layers.0\n"
              "wait reduce_scatter(dp) in layers.0\n")
        << "the one copy is the seed; the last forward is dead code";
  });
}

size_t occurrences(const std::string& text, const std::string& word) {
  size_t count = 0;
  for (size_t at = text.find(word); at != std::string::npos; at = text.find(word, at + 1)) ++count;
  return count;
}

TEST(FsdpProgram, ReshardingGathersTwiceAlsoUnderRecomputeAndKeepingGathersOnce) {
  launch({{"dp", 2}}, {.device = DeviceKind::cpu}, [](const DeviceMesh& mesh) {
    const auto gathers = [&](const LlamaPlanOptions& plan) {
      LlamaRank rank({.plan = plan}, mesh);
      return occurrences(collectives(rank), "wait all_gather(dp) in layers.1\n");
    };
    EXPECT_EQ(gathers({}), 2U);
    EXPECT_EQ(gathers({.recompute = Recompute::block}), 2U);
    EXPECT_EQ(gathers({.reshard_after_forward = false}), 1U);
  });
}

TEST(FsdpProgram, ATableLargerThanTheBatchStaysShardedAndMatchesOneDevice) {
  LlamaRun run{.batch = 5, .seq = 3};
  run.config.vocab_size = 101;
  run.config.padding_token = 1;
  launch({{"dp", 2}}, {.device = DeviceKind::cpu}, [&](const DeviceMesh& mesh) {
    LlamaRank rank(run, mesh);
    int64_t largest = 0;
    for (const Instruction& instruction : rank.trainer.segments(rank.batch(0))[0].executable->program()) {
      if (instruction.context.scope != "embed_tokens" || !instruction.asynchronous()) continue;
      for (const Use& use : instruction.uses) largest = std::max(largest, use.view.size());
    }
    EXPECT_EQ(largest, run.batch * run.seq * run.config.hidden_size);
  });
  expect_same_as_one_device(train(run, {{"pp", 2}, {"dp", 3}}), run);
  run.options = {.micro_batch = 1, .reduce_every_micro_batch = false};
  expect_same_as_one_device(train(run, {{"replicate", 2}, {"dp", 2}, {"tp", 2}}), run);
}

TEST_P(Fsdp, UnevenShardsMatchOneDeviceAndOnAGpuTravelAsEqualCounts) {
  LlamaRun run{.batch = 5, .steps = 2};
  run.config.layers = 1;
  run.config.qkv_bias = run.config.qk_norm = true;
  run.options.micro_batch = 1;
  for (const MeshShape& shape : {MeshShape{{"dp", 5}}, MeshShape{{"dp", 3}, {"tp", 2}}}) {
    expect_same_as_one_device(train(run, shape, launch_options()), run);
  }
  on_mesh({{"dp", 5}}, [&](const DeviceMesh& mesh) {
    LlamaRank rank(run, mesh);
    std::string described;
    for (const Instruction& instruction : rank.trainer.segments(rank.batch(0))[0].executable->program()) {
      if (!instruction.starts_collective() || instruction.context.scope != "layers.0") continue;
      described += instruction.communication()->description + '\n';
    }
    // A list of counts that differ is written in brackets. A block has seven matrices and seven vectors.
    const bool on_gpu = GetParam().device == DeviceKind::cuda;
    EXPECT_EQ(described.find('[') == std::string::npos, on_gpu) << described;
    EXPECT_EQ(occurrences(described, " f32"), 2U * (on_gpu ? 8 : 14)) << described;
  });
}

TEST(FsdpProgram, PostponedGradientsAreReducedOnlyInTheLastMicroBatch) {
  launch({{"dp", 2}}, {.device = DeviceKind::cpu}, [](const DeviceMesh& mesh) {
    LlamaRank rank({.options = {.micro_batch = 1, .reduce_every_micro_batch = false}, .batch = 10}, mesh);
    std::string summary;
    for (const Trainer::Segment& segment : rank.trainer.segments(rank.batch(0))) {
      const bool reduces = occurrences(to_string(segment.executable->program()), "reduce_scatter(dp) in layers") > 0;
      summary += fmt::format("{} x{}{}; ", segment.name, segment.repeats, reduces ? " reduces" : "");
    }
    EXPECT_EQ(summary, "micro-batch 1 x1; micro-batch 2 x3; micro-batch 5 x1 reduces; update x1; ");
  });
}

TEST(FsdpProgram, DdpReducesBucketsBehindTheRestOfBackward) {
  launch({{"replicate", 2}}, {.device = DeviceKind::cpu}, [](const DeviceMesh& mesh) {
    Stack model(4, 4, 4);
    replicate(model, 2 * 16 * sizeof(float));
    materialize(model, mesh);
    const DTensor x = spread(mesh, {2, 4}, counting(8), {Shard{0}});
    const Executable step(mesh.device(), mesh.device().recorder().record([&] { model(x).backward(x); }));
    const std::string text = to_string(step.program());
    EXPECT_EQ(occurrences(text, "start all_reduce"), 2U);
    const std::vector order{text.find("start all_reduce"), text.find("grad_weight in layers.1"),
                            text.find("grad_weight in layers.0"), text.find("wait all_reduce")};
    EXPECT_TRUE(std::ranges::is_sorted(order) && order.back() != std::string::npos) << text;
  });
}

TEST(FsdpErrors, UnitsShardedInAnotherOrderOnOneRankAreNamed) {
  EXPECT_TRUE(fails_with({"rank 0", "rank 1", "layers.0"}, [] {
    launch({{"dp", 2}}, {.device = DeviceKind::cpu}, [](const DeviceMesh& mesh) {
      Stack model(2, 4, 4);
      if (mesh.rank() == 1) fully_shard(model, mesh);
      for (Linear& layer : model.layers) fully_shard(layer, mesh);
      materialize(model, mesh);
      model(spread(mesh, {2, 4}, counting(8), {Shard{0}}));
    });
  }));
}

TEST(FsdpErrors, CallsInTheWrongOrderOrOnTheWrongMeshAreNamed) {
  launch({{"a", 1}, {"dp", 1}, {"tp", 2}}, {.device = DeviceKind::cpu}, [](const DeviceMesh& mesh) {
    Stack model(1, 4, 4);
    const DTensor x = spread(mesh["dp"], {1, 4}, counting(4), {Replicate{}});
    EXPECT_TRUE(fails_with({"no memory", "materialize"}, [&] { model(x); }));
    EXPECT_TRUE(fails_with({"3 axes"}, [&] { fully_shard(model, mesh); }));
    parallelize_module(model, mesh["tp"], {{"layers.0", ColwiseParallel{}}});
    EXPECT_TRUE(fails_with({"layers.0.weight", "Shard(0) on tp"}, [&] { fully_shard(model, mesh["tp"]); }));
    fully_shard(model, mesh["dp"]);
    EXPECT_TRUE(fails_with({"layers.0", "parallelize_module first"},
                           [&] { parallelize_module(model, mesh["tp"], {{"layers.0", ColwiseParallel{}}}); }));
    materialize(model, mesh);
    EXPECT_TRUE(fails_with({"before materialize"}, [&] { fully_shard(model, mesh["dp"]); }));
  });
}

}  // namespace
}  // namespace weft::testing
