// A mixture of experts in a model that a user might write.

#include <gmock/gmock.h>

#include "tests/support/allocations.h"
#include "tests/support/devices.h"
#include "tests/support/values.h"
#include "weft/weft.h"

namespace weft::testing {
namespace {

WEFT_DEVICE_SUITE(SparseModel);

/// Its activations are [batch, seq, features], and a norm follows each residual.
struct Tagger : Layer<Tagger> {
  explicit Tagger(const ExpertOptions& options) {
    for (int i = 0; i < options.layers; ++i) mixtures.emplace_back(6, 5, options);
    register_modules({{"embed", embed}, {"mixtures", mixtures}, {"norm", norm}, {"head", head}});
  }
  DTensor forward(const DTensor& tokens, const TokenRows& rows) const {
    DTensor x = embed(tokens);
    for (const MixtureOfExperts& mixture : mixtures) x = tanh(x + mixture(x, rows));
    return head(reshape(norm(x), {-1, 6}));
  }

  Embedding embed{11, 6, {.deviation = 1}};
  ModuleList<MixtureOfExperts> mixtures;
  LayerNorm norm{6};
  Linear head{6, 11, {.deviation = 0.4F}};
};

struct TaggerJob {
  ExpertOptions experts{.experts = 7, .top_k = 2, .balance_weight = 0.5F, .layers = 2, .deviation = 0.4F};
  bool collapsed = false;  ///< Whether the router sends every token to the first experts.
  Recompute recompute = Recompute::none;
  bool frozen = false;  ///< The experts, and not their routers.
};

struct TaggerOutcome {
  Floats scalars;
  std::map<std::string, Floats> state;
  size_t micro_batches = 0;
};

TaggerOutcome train_tagger(const TaggerJob& job, const MeshShape& shape, const LaunchOptions& options) {
  TaggerOutcome outcome;
  launch(shape, options, [&](const DeviceMesh& mesh) {
    Tagger model(job.experts);
    if (mesh.has_axis("ep")) parallelize_module(model, mesh["ep"], {{"mixtures.*", ExpertParallel{}}});
    if (mesh.has_axis("tp")) parallelize_module(model, mesh["tp"], {{"mixtures.*", ExpertTensorParallel{}}});
    for (MixtureOfExperts& mixture : model.mixtures) {
      recompute(mixture, job.recompute);
      if (job.frozen) mixture.experts.freeze();
      if (mesh.has_axis("dp")) fully_shard(mixture, mesh["dp"]);
      if (!job.collapsed) continue;
      mixture.gate.add_hook([](const DTensor& x, const Module::Forward& forward) {
        const DTensor logits = forward(x)[0];
        return Module::Outputs{tanh(logits) - 3 * arange(x.mesh(), logits.shape()[1])};
      });
    }
    if (mesh.has_axis("pp")) split_stages(model, mesh["pp"], {.blocks = "mixtures.*"});
    const auto loss = [&](const Batch& batch) {
      return cross_entropy(model(batch.tokens, TokenRows{.positions = batch["positions"], .targets = batch.targets}),
                           flatten(batch.targets));
    };
    Trainer trainer(model, mesh, Sgd{.lr = 0.1, .momentum = 0.5}, loss, {.poison_memory = true});

    Draws draws(3);
    const DeviceMesh data = data_mesh(mesh);
    const auto draw = [&](const std::function<int(int)>& id) {
      std::vector<int32_t> ids(6 * 5);
      for (int i = 0; i < std::ssize(ids); ++i) ids[i] = id(i);
      return distribute_tensor(Tensor::from_values(mesh.device(), {6, 5}, ids), data,
                               std::vector<Placement>(data.ndim(), kBySample));
    };
    Batch batch{draw([&](int) { return draws.between(0, 10); }), draw([&](int) { return draws.between(-3, 10); })};
    batch.set("positions", draw([](int i) { return i % 5 % (1 + i / 5); }));
    trainer.step(batch);
    trainer.step(batch);
    const int64_t allocations = allocations_so_far();
    const StepResult result = trainer.step(batch);
    if (options.device == DeviceKind::cpu) {
      EXPECT_EQ(allocations_so_far(), allocations);
    }

    TaggerOutcome own{.micro_batches = trainer.micro_batches(batch).size()};
    for (const double value :
         {result.loss, result.grad_norm, result.metrics["balance_loss"], result.metrics["expert_imbalance"]})
      own.scalars.push_back(static_cast<float>(value));
    for (const auto& [name, tensor] : trainer.state_dict()) own.state[name] = whole(tensor);
    if (mesh.rank() == 0) outcome = own;
  });
  return outcome;
}

TaggerOutcome expect_tagger_as_on_one_device(TaggerJob job, const MeshShape& shape, const LaunchOptions& options) {
  SCOPED_TRACE(to_string(shape));
  TaggerOutcome outcome = train_tagger(job, shape, options);
  job.recompute = Recompute::none;
  const TaggerOutcome expected = train_tagger(job, {{"dp", 1}}, {.device = DeviceKind::cpu});
  EXPECT_THAT(outcome.scalars, ::testing::Pointwise(::testing::FloatNear(5e-5F), expected.scalars));
  for (const auto& [name, values] : expected.state) EXPECT_TRUE(close_to(outcome.state.at(name), values, 2e-4)) << name;
  return outcome;
}

TEST_P(SparseModel, MatchesOneDevice) {
  expect_tagger_as_on_one_device({}, {{"ep", 3}}, launch_options());
  // Three experts over two ranks are sharded by their rows, and a pipeline may cut the batch of its own accord.
  expect_tagger_as_on_one_device({.experts = {3, 3, false, 0, 2, 0.4F}}, {{"dp", 2}}, launch_options());
  if (GetParam().device != DeviceKind::cpu) return;
  expect_tagger_as_on_one_device({.recompute = Recompute::cheap}, {{"dp", 2}, {"ep", 2}, {"tp", 2}}, launch_options());
  expect_tagger_as_on_one_device({.recompute = Recompute::block}, {{"ep", 8}}, launch_options());
  EXPECT_GT(expect_tagger_as_on_one_device({}, {{"pp", 2}, {"ep", 2}}, launch_options()).micro_batches, 1);
}

// Only a rank with more rows than it keeps needs the tokens in the backward pass, but all must join in their gather.
TEST(SparseLayer, FrozenExpertsMayLeaveARankWithAllOfThemOrNone) {
  expect_tagger_as_on_one_device({.frozen = true}, {{"ep", 8}}, {.device = DeviceKind::cpu});
  expect_tagger_as_on_one_device({.experts = {1, 1, false, 0, 2, 0.4F}, .frozen = true}, {{"ep", 2}},
                                 {.device = DeviceKind::cpu});
}

TEST_P(SparseModel, ARouterThatSendsEveryTokenToOneExpertNeedsNoMoreMemory) {
  TaggerJob job{.collapsed = true};
  job.experts.top_k = 1;
  job.experts.normalize = false;
  const TaggerOutcome outcome = expect_tagger_as_on_one_device(job, {{"ep", 3}}, launch_options());
  EXPECT_FLOAT_EQ(outcome.scalars.back(), 7);
}

TEST(SparseLayer, GathersItsTokensOnlyFromTheRanksThatShareItsExperts) {
  launch({{"ep", 2}, {"cp", 2}}, {.device = DeviceKind::cpu}, [](const DeviceMesh& mesh) {
    MixtureOfExperts layer(6, 5, {.experts = 4, .top_k = 2});
    ExpertParallel{}(layer, mesh["ep"]);
    materialize(layer, mesh);
    const DTensor x = spread(mesh, {8, 6}, counting(48), {Shard{0, 4}, Shard{0}});
    DTensor y;
    const std::string listing = to_string(mesh.device().recorder().record([&] { y = layer(x); }));
    EXPECT_THAT(listing, ::testing::HasSubstr("reduce_scatter(ep)"));
    EXPECT_THAT(listing, ::testing::Not(::testing::HasSubstr("(cp)")));
    EXPECT_EQ(y.layout(), x.layout());
  });
}

TEST(SparseLayer, CanSkipTheDocumentsThatHaveNoTarget) {
  launch({{"ep", 2}}, {.device = DeviceKind::cpu}, [](const DeviceMesh& mesh) {
    MixtureOfExperts layer(2, 5, {.experts = 3, .top_k = 2, .deviation = 0.4F, .skip_padding = true});
    ExpertParallel{}(layer, mesh);
    materialize(layer, mesh);
    const auto ids = [&](const std::vector<int32_t>& values) {
      return distribute_tensor(Tensor::from_values(mesh.device(), {2, 3}, values), mesh, {kBySample});
    };
    const DTensor x = spread(mesh, {6, 2}, counting(12), {Shard{0, 3}});
    Floats expected = whole(layer(x));
    ASSERT_NE(expected[4], 0);
    expected[4] = expected[5] = 0;
    const TokenRows rows{.positions = ids({0, 1, 0, 0, 1, 2}), .targets = ids({-1, 1, -1, 1, -1, -1})};
    EXPECT_TRUE(close_to(whole(layer(x, rows)), expected, 1e-6));
  });
}

TEST(SparseLayer, TakesABatchWithNoSamples) {
  launch({{"ep", 2}}, {.device = DeviceKind::cpu}, [](const DeviceMesh& mesh) {
    Tagger model(TaggerJob{}.experts);
    ExpertParallel{}(model, mesh);
    Trainer trainer(model, mesh, Sgd{}, [&](const Batch& batch) {
      return cross_entropy(model(batch.tokens, TokenRows{.targets = batch.targets}), flatten(batch.targets));
    });
    const StepResult result = trainer.step(local_batch(mesh, 2, 5, {}, {}));
    EXPECT_EQ(result.count, 0);
    EXPECT_FALSE(result.updated);
  });
}

TEST(SparseLayer, BalanceIsTakenForEachDocumentAndLeavesOutNegativeChoices) {
  launch({{"ep", 2}}, {.device = DeviceKind::cpu}, [](const DeviceMesh& mesh) {
    const auto ids = [&](const Shape& shape, const std::vector<int32_t>& values) {
      return distribute_tensor(Tensor::from_values(mesh.device(), shape, values), mesh, {Replicate{}});
    };
    const DTensor probabilities = spread(mesh, {3, 2}, {0.75F, 0.25F, 0.5F, 0.5F, 0.25F, 0.75F}, {Shard{0}});
    const TokenRows rows{.positions = ids({1, 3}, {0, 1, 0}), .targets = ids({1, 3}, {-1, 1, 1})};
    const Balance balance = measure_balance(cast(probabilities, DType::bf16), ids({3, 1}, {0, -1, 1}), rows);
    // Each document has one target. The first has 0.5 choices per token of an expert whose mean probability is 0.625.
    EXPECT_FLOAT_EQ(balance.loss.mean().item(), (2 * 0.5F * 0.625F + 2 * 0.75F) / 2);
    EXPECT_FLOAT_EQ(balance.imbalance.mean().item(), 1);
    EXPECT_THAT([&] { measure_balance(probabilities, ids({1, 3}, {0, 0, 1}), rows); },
                ::testing::ThrowsMessage<Error>(::testing::HasSubstr("a row for each of 3 tokens")));
  });
}

TEST(SparseLayer, RefusesWhatItCannotDo) {
  EXPECT_THAT([] { MixtureOfExperts(6, 5, {.experts = 2, .top_k = 3}); },
              ::testing::ThrowsMessage<Error>(::testing::HasSubstr("3 of 2")));
  launch({{"ep", 1}}, {.device = DeviceKind::cpu}, [](const DeviceMesh& mesh) {
    Linear dense(2, 2);
    EXPECT_THAT([&] { ExpertParallel{}(dense, mesh); },
                ::testing::ThrowsMessage<Error>(::testing::HasSubstr("has none")));
  });
}

}  // namespace
}  // namespace weft::testing
