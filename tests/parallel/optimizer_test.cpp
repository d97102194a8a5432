// Rules that users write, out of ordinary ops.

#include "tests/parallel/llama_run.h"
#include "tests/support/allocations.h"
#include "tests/support/devices.h"
#include "tests/support/errors.h"
#include "tests/support/scratch.h"
#include "weft/weft.h"

namespace weft::testing {
namespace {

WEFT_DEVICE_SUITE(OwnRule);

struct Lion {
  double lr = 1e-4;
  float beta1 = 0.9F, beta2 = 0.99F;
  double weight_decay = 0;

  static std::vector<std::string> state_names() { return {"exp_avg"}; }
  void update(ParameterUpdate& p) const {
    DTensor& mean = p.state("exp_avg");
    p.weight = p.weight - p.lr * (sign(beta1 * mean + (1 - beta1) * p.grad) + p.weight_decay * p.weight);
    mean = beta2 * mean + (1 - beta2) * p.grad;
  }
};

/// It needs the norms of whole tensors, and the step for its bias corrections.
struct Lamb {
  double lr = 0.02;
  double weight_decay = 0.1;

  static std::vector<std::string> state_names() { return {"exp_avg", "exp_avg_sq"}; }
  static void update(ParameterUpdate& p) {
    DTensor &mean = p.state("exp_avg"), &variance = p.state("exp_avg_sq");
    mean = 0.9F * mean + 0.1F * p.grad;
    variance = 0.95F * variance + 0.05F * p.grad * p.grad;
    const auto corrected = [&](const DTensor& x, float beta) { return x / (1 - exp(p.step * std::log(beta))); };
    const DTensor change =
        corrected(mean, 0.9F) / (sqrt(corrected(variance, 0.95F)) + 0.01F) + p.weight_decay * p.weight;
    p.weight = p.weight - p.lr * sqrt(sum(p.weight * p.weight) / sum(change * change)) * change;
  }
};

/// Like Muon, it sends each matrix to one owner, takes a Newton-Schulz step on it there, and then brings them all back.
struct OwnedMatrices {
  double lr = 0.05;

  static std::vector<std::string> state_names() { return {"momentum"}; }
  static void update(GroupUpdate& group) {
    std::vector<ParameterUpdate> updates;
    std::vector<DTensor> owned;
    for (size_t i = 0; i < group.size(); ++i) {
      ParameterUpdate& p = updates.emplace_back(group.parameter(i));
      p.state("momentum") = 0.5F * p.state("momentum") + p.grad;
      Layout owner = Layout::replicated(2);
      for (int axis = 0; axis < group.mesh().ndim(); ++axis) {
        if (!p.weight.layout().split_by(axis)) continue;
        owner.dims[0].push_back({.axis = axis, .owner = static_cast<int>(i) % group.mesh().shape()[axis].size});
      }
      owned.push_back(p.state("momentum").redistribute(owner));
    }
    for (DTensor& matrix : owned) {
      const Tensor& local = matrix.to_local();
      if (local.size() == 0) continue;
      const DTensor whole(local, group.mesh(), local.shape(), Layout::replicated(2));
      const DTensor x = whole / sqrt(sum(whole * whole));
      const DTensor result = 1.5F * x - 0.5F * matmul(matmul(x, transpose(x)), x);
      matrix = DTensor(result.to_local(), group.mesh(), matrix.shape(), matrix.layout());
    }
    for (ParameterUpdate& p : updates) {
      p.weight = p.weight - p.lr * owned[p.index];
      group.apply(p);
    }
  }
};

/// A rule that is just a function.
struct RuleOf {
  std::function<void(ParameterUpdate&)> update;
  std::vector<std::string> names;
  double lr = 1;

  std::vector<std::string> state_names() const { return names; }
};

/// The gradient of `matrix`, which `tied` is too, is (3, -4) times the scale. That of `vector` is 12 times the scale.
struct Weights : Module {
  Parameter matrix{{2, 1}, {.mean = 1}}, tied = matrix, unused{{2, 2}, {.mean = 1}}, vector{{1}, {.mean = 2}};

  explicit Weights(const DeviceMesh& mesh, DType dtype = DType::f32) {
    register_parameters({{"matrix", matrix}, {"tied", tied}, {"unused", unused}, {"vector", vector}});
    fully_shard(*this, mesh);
    materialize(*this, mesh, {.dtype = dtype});
  }
  void backward(const DeviceMesh& mesh, float scale = 1) const {
    const DTensor x = spread(mesh, {2, 1}, {1.5F, -2}, {Replicate{}}, matrix.value().dtype());
    ((sum(matrix.value() * x) + sum(tied.value() * x) + sum(vector.value()) * 12) * scale).backward();
  }
};

using State = std::map<std::string, Floats>;

State whole_state(const StateDict& tensors) {
  State state;
  for (const auto& [name, tensor] : tensors) state[name] = whole(tensor);
  return state;
}

TEST_P(OwnRule, LionFollowsItsFormulaAndSkipsWhatItShould) {
  on_mesh({{"dp", 2}}, [](const DeviceMesh& mesh) {
    const Weights model(mesh);
    Optimizer optimizer(model, Lion{.lr = 0.1, .weight_decay = 0.5}, {.clip = INFINITY});
    double weight = 1, mean = 0, vector = 2, lr = 0.1;
    // The small negative gradient is outweighed by the momentum.
    for (const float scale : {1.0F, NAN, -0.05F, INFINITY, -2.0F}) {
      model.backward(mesh, scale);
      optimizer.step();
      if (!std::isfinite(scale)) continue;
      const double direction = 0.9 * mean + 0.1 * 3 * scale > 0 ? 1 : -1;
      weight -= lr * (direction + 0.5 * weight);
      vector -= lr * direction;
      mean = 0.99 * mean + 0.01 * 3 * scale;
      optimizer.set_learning_rate(lr *= 2);
    }
    model.backward(mesh);
    optimizer.step(scalar(mesh, 0));

    const State state = whole_state(optimizer.state_dict());
    EXPECT_NEAR(whole(model.matrix.master())[0], weight, 1e-6);
    EXPECT_NEAR(model.vector.master().item(), vector, 1e-6);
    EXPECT_NEAR(state.at("exp_avg/matrix")[0], mean, 1e-6);
    EXPECT_EQ(state.at("updates"), (Floats{3, 0}));
    EXPECT_EQ(whole(model.unused.master()), Floats(4, 1));
    EXPECT_FALSE(state.contains("exp_avg/tied"));
  });
}

TEST_P(OwnRule, SeesTheClippedMeanGradientAndTheStepAndMaySwapTensors) {
  on_mesh({{"dp", 2}}, [](const DeviceMesh& mesh) {
    const Weights model(mesh, DType::bf16);
    const auto update = [](ParameterUpdate& p) {
      p.state("before") = p.weight;
      p.weight = (p.grad * p.step).redistribute(Layout::replicated(p.grad.ndim()));
    };
    Optimizer optimizer(model, RuleOf{update, {"before"}}, {.clip = 3.25});
    for (int step = 0; step < 2; ++step) {
      model.backward(mesh);
      optimizer.step(scalar(mesh, 2));
    }
    EXPECT_TRUE(close_to(whole(model.matrix.master()), {1.5, -2}, 1e-6));
    EXPECT_EQ(whole(model.matrix.value()), (Floats{1.5, -2})) << "the copy in bf16";
    EXPECT_TRUE(close_to(whole(optimizer.state_dict().at("before/matrix")), {0.75, -1}, 1e-6));
  });
}

TEST(OwnRuleOnCpu, EachGroupHasItsOwnRuleStateAndLearningRate) {
  launch({{"dp", 2}}, {.device = DeviceKind::cpu}, [](const DeviceMesh& mesh) {
    const Weights model(mesh);
    Optimizer optimizer(model, Lion{.lr = 0.1},
                        {.clip = INFINITY,
                         .groups = {{.pattern = "vector", .lr_scale = 0.5, .rule = AdamW{.lr = 1, .beta1 = 0.5}},
                                    {.pattern = "unused", .rule = Sgd{}}}});
    optimizer.set_learning_rate(0.2);
    model.backward(mesh);
    optimizer.step();
    EXPECT_TRUE(close_to(whole(model.matrix.master()), {0.8, 1.2}, 1e-6));
    EXPECT_NEAR(model.vector.master().item(), 1, 1e-5);
    std::vector<std::string> names;
    for (const auto& [name, tensor] : optimizer.state_dict()) names.push_back(name);
    EXPECT_EQ(names, (std::vector<std::string>{"bias_corrections/vector", "exp_avg/matrix", "exp_avg/vector",
                                               "exp_avg_sq/vector", "updates"}));
  });
}

TEST(OwnRuleOnCpu, MistakesAreNamed) {
  launch({{"dp", 1}}, {.device = DeviceKind::cpu}, [](const DeviceMesh& mesh) {
    const Weights model(mesh);
    const auto step = [&](const UpdateRule& rule, const OptimizerOptions& options = {}) {
      return [&, rule, options] {
        model.backward(mesh);
        Optimizer(model, rule, options).step();
      };
    };
    EXPECT_TRUE(fails_with({"\"mean\"", "state_names"}, step(RuleOf{[](ParameterUpdate& p) { p.state("mean"); }})));
    EXPECT_TRUE(fails_with({"weight of \"matrix\"", "[2, 1]", "[]"},
                           step(RuleOf{[](ParameterUpdate& p) { p.weight = sum(p.grad); }})));
    EXPECT_TRUE(fails_with({"\"a\"", "name of its own"}, step(RuleOf{{}, {"a", "a"}})));
    EXPECT_TRUE(fails_with({"\"vector\"", "positive"},
                           step(Lion{.lr = 0}, {.groups = {{.pattern = "vector", .rule = AdamW{}}}})));
    EXPECT_TRUE(fails_with({"\"matrix\"", "[2, 1]", "[]"}, [&] { model.matrix.assign(scalar(mesh, 1)); }));
  });
}

/// A Llama with tied embeddings, whose parameters are shared among four rules.
struct MixedRules {
  static LlamaConfig config() {
    LlamaConfig config = small_llama();
    config.layers = 2;
    config.tie_embeddings = true;
    return config;
  }
  static Llama& planned(Llama& model, const DeviceMesh& mesh) {
    parallelize_llama(model, mesh);
    return model;
  }

  explicit MixedRules(const DeviceMesh& mesh)
      : data(data_mesh(mesh)),
        trainer(planned(model, mesh), mesh, Lamb{}, [this](const Batch& b) { return model.loss(b.tokens, b.targets); },
                {.optimizer = {.groups = {{.pattern = "**.mlp.*.weight", .rule = OwnedMatrices{}},
                                          {.pattern = "**.self_attn.*.weight", .rule = Muon{.lr = 0.01}},
                                          {.pattern = "**.*norm.weight", .rule = AdamW{.lr = 0.01, .epsilon = 0.01}}}},
                 .poison_memory = true}) {}

  Batch batch(int seed, bool labelled = true) const {
    Draws draws(seed);
    const auto draw = [&](bool valid) {
      std::vector<int32_t> ids(20, kIgnoredTarget);
      if (valid) std::ranges::generate(ids, [&] { return draws.between(0, 18); });
      return distribute_tensor(Tensor::from_values(data.device(), {4, 5}, ids), data,
                               std::vector<Placement>(data.ndim(), kBySample));
    };
    return {draw(true), draw(labelled)};
  }

  /// Steps `first` up to `end`, each at a learning rate of its own, and each followed by a step that must be skipped.
  void train(int first, int end) {
    for (int step = first; step < end; ++step) {
      trainer.set_learning_rate(0.02 / (1 + step));
      EXPECT_TRUE(trainer.step(batch(step)).updated);
      EXPECT_FALSE(trainer.step(batch(step, false)).updated);
    }
  }

  DeviceMesh data;
  Llama model{config()};
  Trainer trainer;
};

TEST(OwnRuleOnCpu, RulesOverWholeTensorsTrainAndResumeOnAnyMeshAsInAPlainLoop) {
  const LaunchOptions on_cpu{.device = DeviceKind::cpu};
  State expected;
  launch({{"x", 1}}, on_cpu, [&](const DeviceMesh& mesh) {
    MixedRules run(mesh);
    Optimizer optimizer = run.trainer.optimizer();
    for (int step = 0; step < 4; ++step) {
      const Batch batch = run.batch(step);
      run.model.loss(batch.tokens, batch.targets).mean().backward();
      optimizer.set_learning_rate(0.02 / (1 + step));
      optimizer.step();
    }
    expected = whole_state(run.trainer.state_dict());
    expected.erase("dropout_counter");
  });
  EXPECT_EQ(expected.at("updates"), (Floats{4, 0}));

  // Each mesh takes one step, from the checkpoint of the one before.
  const Scratch folder;
  int step = 0;
  for (const MeshShape& shape :
       {MeshShape{{"dp", 2}, {"tp", 2}}, {{"dp", 3}}, {{"pp", 2}, {"dp", 2}}, {{"pp", 2}, {"tp", 2}}}) {
    launch(shape, on_cpu, [&](const DeviceMesh& mesh) {
      MixedRules run(mesh);
      Checkpointer checkpoints(mesh, folder / "run");
      if (step > 0) load_state(checkpoints.latest()->tensors(), run.trainer.state_dict());
      run.train(step, step + 1);
      checkpoints.save(step + 1, run.trainer.state_dict());
      checkpoints.wait();
      if (step < 3) return;
      const State state = whole_state(run.trainer.state_dict());
      for (const auto& [name, values] : expected) EXPECT_TRUE(close_to(state.at(name), values, 2e-4)) << name;
    });
    ++step;
  }
}

TEST(OwnRuleOnCpu, ReplaysAtTheNewLearningRateWithoutAllocating) {
  launch({{"dp", 2}}, {.device = DeviceKind::cpu}, [](const DeviceMesh& mesh) {
    MixedRules run(mesh);
    const Batch batch = run.batch(0);
    for (int step = 0; step < 2; ++step) run.trainer.step(batch);
    const State before = whole_state(run.model.state_dict());
    run.trainer.set_learning_rate(0);
    const int64_t allocations = allocations_so_far();
    run.trainer.step(batch);
    EXPECT_EQ(allocations_so_far(), allocations);
    EXPECT_EQ(whole_state(run.model.state_dict()), before);
  });
}

TEST_P(OwnRule, AssignTakesAnyLayoutInOrOutsideARecording) {
  on_mesh({{"dp", 2}}, [](const DeviceMesh& mesh) {
    Weights model(mesh, DType::bf16);
    const Weights counter(mesh, DType::bf16);
    counter.freeze();
    counter.unused.assign(spread(mesh, {2, 2}, {1, 2, 3, 4}, {Shard{1}}, DType::bf16));
    EXPECT_EQ(whole(counter.unused.value()), (Floats{1, 2, 3, 4}));
    counter.vector.assign(sum(spread(mesh, {2, 1}, {5, 6}, {Shard{0}}), {0}));
    EXPECT_EQ(counter.vector.master().item(), 11);

    Trainer trainer(model, mesh, Sgd{.lr = 0}, [&](const Batch& /*batch*/) {
      counter.unused.assign(counter.unused.master() * 2);
      return Loss{sum(model.unused.value() * counter.unused.value()), scalar(mesh, 1)};
    });
    const Batch batch = zero_batch(mesh, 2, 1);
    for (const float times : {2.0F, 4.0F, 8.0F}) {
      EXPECT_EQ(trainer.step(batch).loss, 5 * times) << "the step reads the value that it began with";
      EXPECT_EQ(whole(counter.unused.value())[0], times);
    }
  });
}

TEST(OwnRuleOnCpu, AssignReachesTheStageThatOwnsAParameter) {
  launch({{"pp", 2}}, {.device = DeviceKind::cpu}, [](const DeviceMesh& mesh) {
    MixedRules run(mesh);
    for (const auto& [name, parameter] : run.model.named_parameters()) parameter.assign(parameter.master() * 0);
    EXPECT_NEAR(run.trainer.evaluate(run.batch(0)).loss, std::log(19), 1e-6);
    const Parameter last = run.model.named_parameters().back().item;
    last.assign(spread(mesh, {12}, counting(12), {Shard{0}}));
    EXPECT_EQ(whole(last.master()), counting(12));
  });
}

}  // namespace
}  // namespace weft::testing
