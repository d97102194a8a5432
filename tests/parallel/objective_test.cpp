// Batches of any tensors, auxiliary losses, metrics, and pipelines through models that are not one chain of blocks.

#include "tests/support/allocations.h"
#include "tests/support/devices.h"
#include "tests/support/errors.h"
#include "tests/support/values.h"
#include "weft/weft.h"

namespace weft::testing {
namespace {

const LaunchOptions kCpuRanks{.device = DeviceKind::cpu};
constexpr int kFeatures = 4;

/// Its members are registered in another order than they run in.
struct Regressor : Layer<Regressor> {
  Parameter gain{{kFeatures}, {.mean = 1, .deviation = 0.3F}};
  Linear last{kFeatures, 1, {.deviation = 0.5F}}, a{kFeatures, kFeatures, {.deviation = 0.5F}},
      b{kFeatures, kFeatures, {.deviation = 0.5F}}, c{kFeatures, kFeatures, {.deviation = 0.5F}},
      first{kFeatures, kFeatures, {.bias = true, .deviation = 0.5F}};

  Regressor() {
    register_parameters({{"gain", gain}});
    register_modules({{"last", last}, {"a", a}, {"b", b}, {"c", c}, {"first", first}});
  }

  /// `early` skips both cuts, and `positive` is an i32 that skips one.
  DTensor forward(const DTensor& x) const {
    const DTensor early = tanh(first(x)), middle = a(early), positive = middle > 0;
    const DTensor late = c(where(positive, b(middle), x));
    return last(gain.value() * (late + early));
  }
};

Batch regression_batch(const DeviceMesh& data, int first, int samples, bool local = false) {
  Floats x, y;
  std::vector<int32_t> kept;
  for (int sample = first; sample < first + samples; ++sample) {
    for (int i = 0; i < kFeatures; ++i) x.push_back(std::sin(static_cast<float>(7 * sample + 3 * i + 1)));
    y.push_back(2 + std::cos(static_cast<float>(sample)));
    kept.push_back(sample % 3 == 0 ? 1 : 0);
  }
  const std::vector<HostSamples> tensors{{"x", {kFeatures}, x}, {"y", {1}, y}, {"kept", {1}, kept}};
  return local ? local_batch(data, 4, tensors) : global_batch(data, tensors);
}

using RegressionLoss = std::function<Loss(Regressor&, const Batch&)>;

Loss squared_error(Regressor& model, const Batch& batch) { return mse_loss(model(batch["x"]), batch["y"]); }

struct Setting {
  MeshShape mesh;
  int64_t micro_batch = 0;
  bool with_example = false;
};

/// The second step's result, which depends on the first one's gradients.
StepResult second_step(const Setting& setting, const RegressionLoss& loss,
                       const std::function<void(Regressor&)>& prepare = {},
                       const std::function<void(const DeviceMesh&, Regressor&, Trainer&, const Batch&)>& inspect = {}) {
  StepResult result;
  launch(setting.mesh, kCpuRanks, [&](const DeviceMesh& mesh) {
    Regressor model;
    if (prepare) prepare(model);
    fully_shard(model, mesh["dp"]);
    if (mesh.has_axis("pp")) split_stages(model, mesh["pp"], {.cuts = {"b", "c"}});
    const Batch batch = regression_batch(mesh["dp"], 0, 7);
    Trainer trainer(model, mesh, Sgd{.lr = 0.1}, [&](const Batch& part) { return loss(model, part); },
                    {.micro_batch = setting.micro_batch,
                     .poison_memory = true,
                     .example = setting.with_example ? std::optional(batch) : std::nullopt});
    trainer.step(batch);
    const StepResult own = trainer.step(batch);
    if (inspect) inspect(mesh, model, trainer, batch);
    if (mesh.rank() == 0) result = own;
  });
  return result;
}

const Setting kAlone{{{"dp", 1}}};
const std::vector<Setting> kSettings{
    {{{"dp", 1}}, 2}, {{{"dp", 3}}, 1}, {{{"pp", 3}, {"dp", 1}}}, {{{"pp", 3}, {"dp", 2}}, 1, true}};

void expect_same_result(const StepResult& result, const StepResult& expected) {
  EXPECT_NEAR(result.loss, expected.loss, 2e-5 * expected.loss);
  EXPECT_NEAR(result.grad_norm, expected.grad_norm, 2e-5 * expected.grad_norm);
  EXPECT_EQ(result.count, expected.count);
  EXPECT_EQ(result.metrics.size(), expected.metrics.size());
  for (const auto& [name, value] : expected.metrics)
    EXPECT_NEAR(result.metrics[name], value, 2e-5 * std::abs(value)) << name;
}

TEST(Batches, RanksWithFewSamplesAddNoPaddingToAnyLoss) {
  const auto evaluate = [](int ranks, const std::function<Batch(const DeviceMesh&)>& batch_on) {
    StepResult result;
    launch({{"dp", ranks}}, kCpuRanks, [&](const DeviceMesh& mesh) {
      Regressor model;
      const StepResult own =
          Trainer(model, mesh, Sgd{}, [&](const Batch& b) { return squared_error(model, b); }).step(batch_on(mesh));
      if (mesh.rank() == 0) result = own;
    });
    return result;
  };
  const StepResult expected = evaluate(1, [](const DeviceMesh& mesh) { return regression_batch(mesh, 0, 5); });
  EXPECT_EQ(expected.count, 5);
  expect_same_result(evaluate(3,
                              [](const DeviceMesh& mesh) {
                                return regression_batch(mesh, mesh.rank() == 2 ? 1 : 0,
                                                        std::array{1, 0, 4}[mesh.rank()], true);
                              }),
                     expected);
}

TEST(Batches, MistakesNameTheTensor) {
  launch({{"dp", 1}}, kCpuRanks, [](const DeviceMesh& mesh) {
    Batch batch = regression_batch(mesh, 0, 3);
    EXPECT_TRUE(fails_with({"no tensor \"z\"", "\"kept\", \"x\", \"y\""}, [&] { batch["z"]; }));
    EXPECT_TRUE(fails_with({"\"y\" is [2, 1]"}, [&] { batch.set("y", regression_batch(mesh, 0, 2)["y"]).samples(); }));
    const Floats five(5);
    EXPECT_TRUE(fails_with({"\"x\" has 5 values", "[2]"}, [&] { global_batch(mesh, {{"x", {2}, five}}); }));
    EXPECT_TRUE(fails_with({"\"y\" has 1 samples", "\"x\" has 5"},
                           [&] { global_batch(mesh, {{"x", {}, five}, {"y", {5}, five}}); }));
  });
}

/// Terms of every kind, in the first stage, in a recomputed module of the second, and in the loss function.
struct WithTerms {
  static void prepare(Regressor& model) {
    model.a.add_hook([](const DTensor& x, const Module::Forward& forward) {
      Module::Outputs outputs = forward(x);
      add_loss("square", outputs[0] * outputs[0], 0.3F);
      add_metric("active", outputs[0] > 0);
      return outputs;
    });
    model.b.add_inner_hook([](const DTensor& x, const Module::Forward& forward) {
      Module::Outputs outputs = forward(x);
      add_loss("square", outputs[0] * outputs[0], 0.2F);
      add_metric("active", outputs[0] > 0);
      return outputs;
    });
    recompute(model.b);
  }

  Loss operator()(Regressor& model, const Batch& batch) const {
    const DTensor prediction = model(batch["x"]);
    const DTensor chosen = count_from_model ? DTensor(prediction > -0.2F) : batch["kept"];
    add_loss("chosen", {sum(exp(prediction) * chosen), sum(chosen)}, 0.7F);
    add_loss("nothing", {sum(prediction * (batch["kept"] > 1)), sum(batch["kept"] > 1)});
    add_loss("penalty", sum(model.first.weight.value() * model.first.weight.value()), 0.05F);
    return mse_loss(prediction, batch["y"]);
  }

  bool count_from_model = false;
};

TEST(AuxiliaryLosses, GiveTheGradientOfTheSumOfTheirMeansOnAnyMeshAndMicroBatch) {
  for (const bool count_from_model : {false, true}) {
    const WithTerms loss{count_from_model};
    const StepResult expected = second_step(kAlone, loss, WithTerms::prepare);
    EXPECT_EQ(expected.metrics["nothing"], 0);
    for (const Setting& setting : kSettings)
      expect_same_result(second_step(setting, loss, WithTerms::prepare), expected);

    // The same objective, written out as one scalar.
    const auto by_hand = [&](Regressor& model, const Batch& batch) {
      const LossTerms terms(batch.mesh());
      const DTensor error = loss(model, batch).mean();
      const auto mean_of = [&](size_t index) { return terms.all()[index].value.mean(); };
      return Loss{error + 0.3F * mean_of(0) + 0.2F * mean_of(2) + 0.7F * mean_of(4) + 0.05F * mean_of(6),
                  scalar(batch.mesh(), 1)};
    };
    const StepResult whole = second_step(kAlone, by_hand, WithTerms::prepare);
    EXPECT_NEAR(expected.grad_norm, whole.grad_norm, 2e-5 * whole.grad_norm);
    EXPECT_GT(whole.loss, expected.loss);
  }
}

TEST(AuxiliaryLosses, CountsFromTheBatchCostNoProductAndStepsAllocateNothing) {
  second_step(kSettings[2], WithTerms{}, WithTerms::prepare,
              [](const DeviceMesh&, Regressor&, Trainer& trainer, const Batch& batch) {
                const Trainer::Segment& counting = trainer.segments(batch)[0];
                EXPECT_TRUE(counting.name.starts_with("counts"));
                EXPECT_TRUE(std::ranges::none_of(counting.executable->program(), &Instruction::is_product));
              });
  second_step(kSettings[0], WithTerms{}, WithTerms::prepare,
              [](const DeviceMesh&, Regressor&, Trainer& trainer, const Batch& batch) {
                const StepResult kept = trainer.step(batch);
                const double penalty = kept.metrics["penalty"];
                StepResult result;
                for (int step = 0; step < 3; ++step) result = trainer.step(batch);
                const int64_t before = allocations_so_far();
                for (int step = 0; step < 3; ++step) result = trainer.step(batch);
                EXPECT_EQ(allocations_so_far(), before);
                EXPECT_EQ(kept.metrics["penalty"], penalty);
                EXPECT_NE(result.metrics["penalty"], penalty);
              });
}

TEST(AuxiliaryLosses, ALoopOfOnesOwnCollectsThemOrIsRefused) {
  const StepResult expected = second_step(kAlone, WithTerms{}, WithTerms::prepare);
  launch({{"dp", 2}}, kCpuRanks, [&](const DeviceMesh& mesh) {
    Regressor model;
    WithTerms::prepare(model);
    materialize(model, mesh);
    Optimizer optimizer(model, Sgd{.lr = 0.1});
    const Batch batch = regression_batch(mesh, 0, 7);
    EXPECT_TRUE(fails_with({"\"penalty\"", "LossTerms"}, [&] { WithTerms{}(model, batch).mean().backward(); }));
    for (int step = 0; step < 2; ++step) {
      const LossTerms terms(mesh);
      terms.objective(WithTerms{}(model, batch)).backward();
      optimizer.step();
    }
    EXPECT_NEAR(optimizer.report().grad_norm, expected.grad_norm, 2e-5 * expected.grad_norm);
  });
}

TEST(AuxiliaryLosses, ACountThatNeedsAGradientIsRefused) {
  const auto dice = [](Regressor& model, const Batch& batch) {
    const DTensor share = sigmoid(model(batch["x"]));
    return Loss{sum(share * batch["y"]), sum(share)};
  };
  EXPECT_TRUE(fails_with({"count", "Detach"}, [&] { second_step(kAlone, dice); }));
}

TEST(Assignments, TakeEffectAfterTheStepWhateverTheMicroBatches) {
  const auto prepare = [](Regressor& model) {
    model.c.weight.freeze();
    model.c.add_inner_hook([&model](const DTensor& x, const Module::Forward& forward) {
      Module::Outputs outputs = forward(x);
      model.c.weight.assign(0.5F * model.c.weight.value() + mean(x * x, {0}));
      return outputs;
    });
  };
  const auto evaluate = [](const DeviceMesh&, Regressor& model, Trainer& trainer, const Batch& batch) {
    const Floats before = whole(model.c.weight.master());
    trainer.evaluate(batch);
    EXPECT_EQ(whole(model.c.weight.master()), before);
  };
  const StepResult expected = second_step(kAlone, squared_error, prepare, evaluate);
  for (const Setting& setting : kSettings) expect_same_result(second_step(setting, squared_error, prepare), expected);

  launch({{"dp", 1}}, kCpuRanks, [&](const DeviceMesh& mesh) {
    Regressor model;
    model.c.weight.freeze();
    DTensor next;
    model.c.add_hook([&](const DTensor& x, const Module::Forward& forward) {
      next = (0.5F * model.c.weight.value() + mean(x * x, {0})).detach();
      return forward(x);
    });
    materialize(model, mesh);
    Optimizer optimizer(model, Sgd{.lr = 0.1});
    const Batch batch = regression_batch(mesh, 0, 7);
    for (int step = 0; step < 2; ++step) {
      squared_error(model, batch).mean().backward();
      optimizer.step();
      model.c.weight.assign(next);
    }
    EXPECT_NEAR(optimizer.report().grad_norm, expected.grad_norm, 2e-5 * expected.grad_norm);
    const DTensor loss = squared_error(model, batch).mean();
    model.c.weight.assign(next);
    EXPECT_TRUE(fails_with({"\"c.weight\" has changed", "after the backward"}, [&] { loss.backward(); }));
  });
}

TEST(Crossings, ALossThatFollowsTheSizeOfItsBatchIsNotCutUnasked) {
  using Change = std::function<DTensor(const DTensor& prediction, int64_t samples)>;
  for (const Change& change :
       std::vector<Change>{[](const DTensor& p, int64_t n) { return add_loss("square", p * p, 1.0F / n), p; },
                           [](const DTensor& p, int64_t n) { return n > 4 ? tanh(p) : sigmoid(p); },
                           [](const DTensor& p, int64_t n) { return dropout(p, 1.0F / (n + 1)); },
                           [](const DTensor& p, int64_t /*n*/) { return reshape(reshape(p, {-1, 7}), {-1, 1}); }}) {
    const auto loss = [&](Regressor& model, const Batch& batch) {
      return mse_loss(change(model(batch["x"]), batch.samples()), batch["y"]);
    };
    expect_same_result(second_step(kSettings[2], loss), second_step(kAlone, loss));
  }
}

TEST(Metrics, PoolTheirCallsAndAreNamedInErrors) {
  const auto loss = [](Regressor& model, const Batch& batch) {
    add_metric("kept", batch["kept"]);
    add_metric("kept", batch["x"] > 1);
    return squared_error(model, batch);
  };
  for (const Setting& setting : kSettings) {
    const Metrics metrics = second_step(setting, loss).metrics;
    EXPECT_DOUBLE_EQ(metrics["kept"], 3.0 / (7 + 7 * kFeatures));
    EXPECT_TRUE(fails_with({"\"kpet\"", "\"kept\""}, [&] { metrics["kpet"]; }));
  }
}

TEST(Crossings, AnyLiveTensorAndAnyParameterMayServeAnotherStage) {
  const auto twice = [](Regressor& model, const Batch& batch) {
    const DTensor flipped = -batch["x"], weight = model.a.weight.value();
    const DTensor plain = model(batch["x"]);
    return mse_loss(plain - model(flipped) * mean(weight), batch["y"]);
  };
  for (const RegressionLoss& loss : {RegressionLoss(squared_error), RegressionLoss(twice)}) {
    for (const Setting& setting : kSettings) expect_same_result(second_step(setting, loss), second_step(kAlone, loss));
  }
}

TEST(Crossings, WithAnExampleAParameterBelongsToTheFirstStageThatUsesIt) {
  second_step({{{"pp", 3}, {"dp", 1}}, 0, true}, squared_error, {},
              [](const DeviceMesh& mesh, Regressor& model, Trainer&, const Batch&) {
                const std::map<char, int> stages{{'f', 0}, {'a', 0}, {'b', 1}, {'c', 2}, {'g', 2}, {'l', 2}};
                for (const auto& [name, weight] : model.state_dict()) {
                  EXPECT_EQ(weight.to_local().size() > 0, stages.at(name[0]) == mesh.rank()) << name;
                }
              });
}

TEST(Crossings, ATensorCannotGoBackToAnEarlierStage) {
  const auto loss = [](Regressor& model, const Batch& batch) {
    return mse_loss(model(batch["x"] * model(batch["x"])), batch["y"]);
  };
  EXPECT_TRUE(
      fails_with({"stage 0 uses", "stage 2 makes", "objective_test.cpp"}, [&] { second_step(kSettings[2], loss); }));
}

struct Mistaken : Layer<Mistaken> {
  static constexpr int kLine = __LINE__;
  DTensor forward(const DTensor& x, int mistake) const {
    const DTensor wide = mistake == 0 ? projection(x) : x;
    const DTensor product = mistake == 1 ? matmul(wide, projection.weight.value()) : wide;
    return mistake == 2 ? product + transpose(product) : table(cast(product + 9, DType::i32));
  }

  Linear projection{5, 2};
  Embedding table{3, 2};
  Mistaken() { register_modules({{"projection", projection}, {"table", table}}); }
};

TEST(Errors, NameTheOperandTheModuleAndTheLine) {
  const auto step = [](int mistake) {
    return [mistake] {
      launch({{"dp", 1}}, kCpuRanks, [&](const DeviceMesh& mesh) {
        ModuleList<Mistaken> model;
        model.emplace_back();
        Trainer(model, mesh, Sgd{}, [&](const Batch& batch) {
          return Loss{sum(model[0](batch["x"], mistake)), scalar(mesh, 1)};
        }).step(regression_batch(mesh, 0, 3));
      });
    };
  };
  const auto line = [](int offset) { return fmt::format("objective_test.cpp:{})", Mistaken::kLine + offset); };
  EXPECT_TRUE(fails_with({"(\"0.projection.weight\") is 5", "(\"x\") is 4", "in \"0.projection\"", line(2)}, step(0)));
  EXPECT_TRUE(fails_with({"matmul", "\"0.projection.weight\"", "in \"0\"", line(3)}, step(1)));
  EXPECT_TRUE(fails_with({"add", "[3, 4]", "[4, 3]", "in \"0\"", line(4)}, step(2)));
  EXPECT_TRUE(fails_with({"in \"0.table\"", line(4)}, step(3))) << "a kernel finds this one, when the step is replayed";
}

}  // namespace
}  // namespace weft::testing
