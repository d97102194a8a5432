#include "tests/parallel/llama_run.h"
#include "tests/support/allocations.h"
#include "tests/support/devices.h"
#include "tests/support/errors.h"
#include "weft/fsdp/fully_shard.h"
#include "weft/nn/materialize.h"
#include "weft/tp/parallelize.h"

namespace weft::testing {

using namespace detail;

namespace {

WEFT_DEVICE_SUITE(Training);

/// Weights whose gradient is simply the input: [3, 4] for `wide` and [12] for `bias`.
struct Probe : Module {
  Linear wide{2, 1, {.deviation = 0}}, unused{2, 2};
  Parameter bias{{1}, {}};
  Probe() {
    register_modules({{"wide", wide}, {"unused", unused}});
    register_parameters({{"bias", bias}});
  }
  void backward(const DeviceMesh& mesh, float scale = 1) const {
    const DTensor x = spread(mesh, {1, 2}, {3 * scale, 4 * scale}, {Replicate{}});
    (sum(wide(x)) + sum(bias.value() * (12 * scale))).backward();
  }
};

TEST_P(Training, ClippingCountsShardsOnceEachAndReplicasOnceInAll) {
  on_mesh({{"tp", 2}}, [](const DeviceMesh& mesh) {
    Probe model;
    parallelize_module(model, mesh, {{"wide", RowwiseParallel{}}});
    materialize(model, mesh);
    Optimizer optimizer(model, Sgd{.lr = 1});
    model.backward(mesh);
    optimizer.step();
    EXPECT_EQ(optimizer.report().grad_norm, 13);
    EXPECT_TRUE(close_to(whole(model.wide.weight.master()), {-3.0F / 13, -4.0F / 13}, 1e-6));
    EXPECT_NEAR(model.bias.master().item(), -12.0 / 13, 1e-6);
  });
}

TEST_P(Training, AdamWFollowsItsFormulaWithGroupsAndLeavesAnUnusedWeightAlone) {
  on_mesh({{"dp", 2}}, [](const DeviceMesh& mesh) {
    Probe model;
    fully_shard(model, mesh);
    materialize(model, mesh);
    const Floats unused = whole(model.unused.weight.master());
    Optimizer optimizer(model, AdamW{.lr = 0.1}, {.clip = INFINITY, .groups = {{"bias", 2, 0.5}}});
    struct Reference {
      double gradient, lr, decay, weight = 0, mean = 0, variance = 0;
    } references[] = {{3, 0.1, 0.1}, {12, 0.2, 0.5}};
    for (int step = 1; step <= 3; ++step) {
      model.backward(mesh, static_cast<float>(step));
      optimizer.step();
      for (Reference& r : references) {
        r.mean = 0.9 * r.mean + 0.1 * r.gradient * step;
        r.variance = 0.95 * r.variance + 0.05 * std::pow(r.gradient * step, 2);
        const double direction =
            r.mean / (1 - std::pow(0.9, step)) / (std::sqrt(r.variance / (1 - std::pow(0.95, step))) + 1e-8);
        r.weight = r.weight * (1 - r.lr * r.decay) - r.lr * direction;
      }
    }
    EXPECT_NEAR(whole(model.wide.weight.master())[0], references[0].weight, 1e-6);
    EXPECT_NEAR(model.bias.master().item(), references[1].weight, 1e-6);
    EXPECT_EQ(whole(model.unused.weight.master()), unused);
  });
}

TEST_P(Training, SgdFollowsItsFormulaAndSkipsAGradientThatIsNotFinite) {
  on_mesh({{"x", 1}}, [](const DeviceMesh& mesh) {
    Probe model;
    materialize(model, mesh);
    Optimizer optimizer(model, Sgd{.lr = 1, .momentum = 0.5, .weight_decay = 0.25}, {.clip = INFINITY});
    for (const float scale : {1.0F, NAN, INFINITY, 1.0F}) {
      model.backward(mesh, scale);
      optimizer.step();
      EXPECT_EQ(optimizer.report().updated, scale == 1);
    }
    EXPECT_EQ(whole(model.wide.weight.master())[0], -3 - (1.5 + 3 - 0.75));
    EXPECT_EQ(model.bias.master().item(), -12 - (6 + 12));
  });
}

TEST_P(Training, MicroBatchesAreWeightedByTheirCounts) {
  on_mesh({{"x", 1}}, [](const DeviceMesh& mesh) {
    // A sample is its summed loss and its count: 10 targets at loss 1, then 100 at loss 2.
    Linear model(1, 1, {.deviation = 0});
    const auto loss = [&](const Batch& batch) { return Loss{sum(model(batch.tokens)), sum(batch.targets)}; };
    Trainer trainer(model, mesh, Sgd{}, loss, {.micro_batch = 1});
    model.weight.assign(Floats{1});
    const StepResult result =
        trainer.step({spread(mesh, {2, 1}, {10, 200}, {Replicate{}}), spread(mesh, {2}, {10, 100}, {Replicate{}})});
    EXPECT_EQ(result.count, 110);
    EXPECT_NEAR(result.loss, 210.0 / 110, 1e-6);
    EXPECT_NEAR(result.grad_norm, 210.0 / 110, 1e-6);
  });
}

TEST_P(Training, ARankWithNoDataAddsNothingAndWithNoneAnywhereNothingChanges) {
  const std::vector tokens{1, 2, 3, 4, 5, 6}, targets{2, 3, 4, 5, 6, 7};
  LlamaRun run;
  run.config.layers = 1;
  StepResult alone;
  on_mesh({{"dp", 1}}, [&](const DeviceMesh& mesh) {
    alone = LlamaRank(run, mesh).trainer.step(local_batch(mesh, 1, 6, tokens, targets));
  });
  on_mesh({{"dp", 2}}, [&](const DeviceMesh& mesh) {
    LlamaRank rank(run, mesh);
    const StepResult result = rank.trainer.step(mesh.rank() == 1 ? local_batch(mesh, 2, 6, tokens, targets)
                                                                 : local_batch(mesh, 2, 6, {}, {}));
    EXPECT_EQ(result.count, 6);
    EXPECT_NEAR(result.loss, alone.loss, 1e-5);
    EXPECT_NEAR(result.grad_norm, alone.grad_norm, 1e-4);

    std::map<std::string, Floats> before;
    for (const auto& [name, tensor] : rank.trainer.state_dict()) before[name] = tensor.to_local().values();
    const StepResult empty = rank.trainer.step(local_batch(mesh, 2, 6, {}, {}));
    EXPECT_FALSE(empty.updated);
    EXPECT_EQ(empty.loss, 0);
    EXPECT_EQ(empty.grad_norm, 0);
    for (const auto& [name, tensor] : rank.trainer.state_dict())
      EXPECT_EQ(tensor.to_local().values(), before[name]) << name;
  });
}

TEST_P(Training, TwoRunsGiveTheSameBitsWithOrWithoutRecompute) {
  LaunchOptions options = launch_options();
  options.kernels.deterministic = true;
  LlamaRun run{.options = {.dtype = DType::bf16}, .steps = 2};
  run.config.layers = 2;
  const MeshShape mesh{{"dp", 2}, {"tp", 2}};
  const Outcome first = train(run, mesh, options);
  for (const Recompute recompute : {Recompute::none, Recompute::cheap, Recompute::block}) {
    run.plan.recompute = recompute;
    EXPECT_TRUE(train(run, mesh, options) == first) << static_cast<int>(recompute);
  }
}

TEST_P(Training, ReplicasStayBitIdentical) {
  // `train` compares the ranks, and on this mesh each reads its own copy.
  LlamaRun run{.options = {.dtype = DType::bf16}, .batch = 5};
  run.config.layers = 1;
  for (run.steps = 1; run.steps <= 3; ++run.steps) {
    EXPECT_GT(train(run, {{"replicate", 2}, {"dp", 1}}, launch_options()).grad_norms.back(), 0);
  }
}

TEST(Recordings, GiveTheBitsOfOpsThatRunAtOnce) {
  launch({{"dp", 2}, {"tp", 2}}, {.device = DeviceKind::cpu}, [](const DeviceMesh& mesh) {
    const LlamaRun run{.plan = {.recompute = Recompute::block}, .options = {.dtype = DType::bf16}};
    LlamaRank recorded(run, mesh), eager(run, mesh);
    Optimizer optimizer(eager.model, Sgd{.lr = 0.1, .momentum = 0.5});
    for (int step = 0; step < 2; ++step) {
      const Batch batch = eager.batch(step);
      const Loss loss = eager.model.loss(batch.tokens, batch.targets);
      EXPECT_NEAR(loss.sum.item() / loss.count.item(), recorded.trainer.step(batch).loss, 1e-6);
      loss.sum.backward();
      optimizer.step(loss.count);
    }
    const StateDict expected = recorded.model.state_dict();
    for (const auto& [name, weight] : eager.model.state_dict())
      EXPECT_EQ(whole(weight), whole(expected.at(name))) << name;
  });
}

TEST(Recordings, AreMadeOnceForEachShape) {
  launch({{"dp", 2}}, {.device = DeviceKind::cpu}, [](const DeviceMesh& mesh) {
    Llama model(small_llama());
    int recordings = 0;
    Trainer trainer(model, mesh, Sgd{.lr = 0}, [&](const Batch& batch) {
      ++recordings;
      return model.loss(batch.tokens, batch.targets);
    });
    Floats losses;
    for (const int seq : {2, 9, 2, 9}) {
      const std::vector<int32_t> ids(seq, 1);
      losses.push_back(static_cast<float>(trainer.step(local_batch(mesh, 1, seq, ids, ids)).loss));
    }
    EXPECT_EQ(recordings, 2);
    EXPECT_EQ(losses[0], losses[2]);
    EXPECT_EQ(losses[1], losses[3]);
  });
}

TEST(Recordings, ReplayWithoutAllocating) {
  launch({{"pp", 2}, {"dp", 2}, {"tp", 2}}, {.device = DeviceKind::cpu}, [](const DeviceMesh& mesh) {
    LlamaRank rank({.options = {.dtype = DType::bf16, .micro_batch = 1}}, mesh);
    const Batch batch = rank.batch(0);
    for (int step = 0; step < 2; ++step) rank.trainer.step(batch);
    const int64_t before = allocations_so_far();
    rank.trainer.set_learning_rate(0.01);
    for (int step = 0; step < 3; ++step) rank.trainer.step(batch);
    EXPECT_EQ(allocations_so_far(), before);
  });
}

TEST(Recordings, NeedLessMemoryTheMoreIsRecomputed) {
  launch({{"dp", 1}}, {.device = DeviceKind::cpu}, [](const DeviceMesh& mesh) {
    const auto arena = [&](Recompute recompute) {
      LlamaRun run{.plan = {.recompute = recompute}, .seq = 64};
      run.config.layers = 12;
      LlamaRank rank(run, mesh);
      rank.trainer.segments(rank.batch(0));
      return static_cast<double>(rank.trainer.arena_bytes());
    };
    EXPECT_LT(arena(Recompute::cheap), 0.85 * arena(Recompute::none));
    EXPECT_LT(arena(Recompute::block), 0.25 * arena(Recompute::none));
  });
}

TEST(Recordings, KeepActivationsWhereTheGradientsAreGoingToBe) {
  launch({{"dp", 1}}, {.device = DeviceKind::cpu}, [](const DeviceMesh& mesh) {
    LlamaRun run{.seq = 16};
    run.config.layers = 12;
    LlamaRank rank(run, mesh);
    const detail::Executable& step = *rank.trainer.segments(rank.batch(0))[0].executable;
    const size_t gradients = rank.trainer.optimizer().moments()[0].item.buffer()->bytes;
    EXPECT_LT(step.arena_bytes() + gradients / 2, detail::plan_memory(step.program()).bytes);
  });
}

TEST(Parameters, MaterializedModuleByModuleHaveTheirOwnValuesAndState) {
  launch({{"x", 1}}, {.device = DeviceKind::cpu}, [](const DeviceMesh& mesh) {
    Probe at_once, in_parts;
    materialize(at_once, mesh);
    materialize(in_parts.wide, mesh);
    materialize(in_parts.unused, mesh);
    materialize(in_parts, mesh);
    EXPECT_EQ(whole(in_parts.unused.weight.master()), whole(at_once.unused.weight.master()));
    EXPECT_EQ(Optimizer(in_parts, Sgd{.momentum = 0.5}).state_dict().size(), 3U);
  });
}

TEST(Parameters, ThatChangeBetweenForwardAndBackwardAreNamed) {
  launch({{"x", 1}}, {.device = DeviceKind::cpu}, [](const DeviceMesh& mesh) {
    Probe model;
    materialize(model, mesh);
    const DTensor stale = sum(model.wide(spread(mesh, {1, 2}, {1, 1}, {Replicate{}})));
    model.backward(mesh);
    Optimizer(model, Sgd{}).step();
    EXPECT_TRUE(fails_with({"wide.weight", "has changed"}, [&] { stale.backward(); }));
    EXPECT_FALSE(model.wide.weight.grad());
  });
}

TEST(Parameters, FrozenAfterAStepStopChanging) {
  launch({{"dp", 2}}, {.device = DeviceKind::cpu}, [](const DeviceMesh& mesh) {
    LlamaRank rank({}, mesh);
    rank.trainer.step(rank.batch(0));
    rank.model.norm.freeze();
    const Floats frozen = whole(rank.model.norm.weight.master()), free = whole(rank.model.lm_head.weight.master());
    rank.trainer.step(rank.batch(1));
    EXPECT_EQ(whole(rank.model.norm.weight.master()), frozen);
    EXPECT_NE(whole(rank.model.lm_head.weight.master()), free);
  });
}

TEST(Recordings, ThatHaveGoneUnusedLongestMakeRoomForNewOnes) {
  launch({{"x", 1}}, {.device = DeviceKind::cpu}, [](const DeviceMesh& mesh) {
    Linear model(1, 1);
    size_t recordings = 0;
    Trainer trainer(model, mesh, Sgd{}, [&](const Batch& batch) {
      ++recordings;
      return Loss{sum(model(batch.tokens)), sum(batch.targets)};
    });
    const auto step = [&](int64_t samples) {
      const DTensor ones = spread(mesh, {samples, 1}, Floats(samples, 1), {Replicate{}});
      EXPECT_EQ(trainer.step({ones, ones}).count, samples);
    };
    for (size_t samples = 2; samples <= Trainer::kMostRecordings + 1; ++samples) {
      step(1);
      step(static_cast<int64_t>(samples));
    }
    EXPECT_EQ(recordings, Trainer::kMostRecordings + 1);
    step(2);
    EXPECT_EQ(recordings, Trainer::kMostRecordings + 2);
  });
}

TEST(TrainerErrors, AConfigThatCannotBeBuiltIsRefused) {
  LlamaConfig odd = small_llama(), short_of_windows = small_llama();
  odd.head_dim = 3;
  short_of_windows.windows = {4};
  EXPECT_TRUE(fails_with({"even", "3"}, [&] { Llama{odd}; }));
  EXPECT_TRUE(fails_with({"1 windows", "3 layers"}, [&] { Llama{short_of_windows}; }));
}

TEST(TrainerErrors, BadSettingsAndLossesAreNamed) {
  launch({{"x", 1}}, {.device = DeviceKind::cpu}, [](const DeviceMesh& mesh) {
    Linear model(1, 1);
    const DTensor one = spread(mesh, {1, 1}, {1}, {Replicate{}});
    const auto step = [&](const UpdateRule& rule, const TrainerOptions& options, const LossFunction& loss) {
      return [=, &model] { Trainer(model, mesh, rule, loss, options).step({one, one}); };
    };
    EXPECT_TRUE(fails_with({"learning rate", "-1"}, step(AdamW{.lr = -1}, {}, {})));
    EXPECT_TRUE(fails_with({"beta2", "1"}, step(AdamW{.beta2 = 1}, {}, {})));
    EXPECT_TRUE(fails_with({"\"bais\"", "no parameter"}, step(AdamW{}, {.optimizer = {.groups = {{"bais"}}}}, {})));
    EXPECT_TRUE(fails_with({"scalars"}, step(AdamW{}, {}, [&](const Batch& b) { return Loss{model(b.tokens), one}; })));
    EXPECT_TRUE(fails_with({"being recorded"}, step(AdamW{}, {}, [&](const Batch& b) {
                             model(b.tokens).item();
                             return Loss{};
                           })));
  });
}

}  // namespace
}  // namespace weft::testing
