#include <algorithm>
#include <set>

#include "tests/ops/op_test.h"
#include "weft/dtensor/emit.h"
#include "weft/fsdp/fully_shard.h"
#include "weft/nn/layers.h"
#include "weft/nn/recompute.h"
#include "weft/pipeline/split.h"
#include "weft/train/trainer.h"

namespace weft::testing {
namespace {

WEFT_OP_SUITE(DropoutOp);

DTensor drop_twice(In x) {
  const Generator generator(x[0].mesh(), 7);
  const TrainingMode mode(generator, std::vector<int64_t>{4, 1});
  const DTensor once = dropout(x[0], 0.25F);
  generator.advance();  // Backward must not notice.
  return dropout(once, 0.25F);
}

TEST_P(DropoutOp, DrawsTheSameMaskUnderEverySharding) {
  expect_op(drop_twice, {{{2, 5, 11}}});
  expect_op(drop_twice, {bf16({22})});
  expect_op(drop_twice, {{{}}});
}

TEST_P(DropoutOp, DropsItsShareAndDrawsAnewForEachCallStepSampleAndSeed) {
  on_one_device([](const DeviceMesh& mesh) {
    const DTensor ones = tensor(mesh, {4000}, Floats(4000, 1));
    std::vector<Floats> masks;
    const auto draw = [&](const Generator& generator) {
      const TrainingMode mode(generator);
      for (int call = 0; call < 2; ++call) masks.push_back(dropout(ones, 0.75F).to_local().values());
      EXPECT_THAT(dropout(ones, 1).to_local().values(), ::testing::Each(0));
    };
    const Generator generator(mesh, 1);
    draw(generator);
    generator.advance();
    draw(generator);
    generator.skip_samples(1);
    draw(generator);
    draw(Generator(mesh, 2));
    for (size_t i = 0; i < masks.size(); ++i) {
      EXPECT_EQ(std::set(masks[i].begin(), masks[i].end()), (std::set<float>{0, 4}));
      EXPECT_NEAR(std::ranges::count(masks[i], 4), 1000, 110);  // Four deviations, as below.
      for (size_t j = 0; j < i; ++j) {
        EXPECT_NEAR(std::inner_product(masks[i].begin(), masks[i].end(), masks[j].begin(), 0.0) / 16, 250, 62);
      }
    }
    EXPECT_THAT(dropout(ones, 0.75F).to_local().values(), ::testing::Each(1));
    EXPECT_TRUE(fails_with({"dropout", "1.5"}, [&] { dropout(ones, 1.5F); }));
  });
}

struct Noisy : Layer<Noisy> {
  Linear in{3, 16, {.deviation = 0.5F}}, out{16, 3, {.deviation = 0.5F}};
  Dropout drop;

  explicit Noisy(float probability) : drop(probability) {
    register_modules({{"in", in}, {"drop", drop}, {"out", out}});
  }
  DTensor forward(const DTensor& x) const { return drop(out(drop(gelu(in(x))))); }
};

struct NoisyOptions {
  float probability = 0.5F;
  double lr = 0.01;
  int64_t micro_batch = 0;
  Recompute recomputed = Recompute::none;
};

/// Seven samples, always the same, over the last axis of a mesh.
struct NoisyRun {
  explicit NoisyRun(const DeviceMesh& mesh, NoisyOptions options = {}) : model(options.probability) {
    const DeviceMesh data = mesh.root_axis(mesh.ndim() - 1);
    if (mesh.has_axis("pp")) split_stages(model, mesh["pp"], {.cuts = {"out"}});
    recompute(model, options.recomputed);
    if (!mesh.has_axis("pp")) fully_shard(model, data);
    batch.tokens = batch.targets = counting(data, {7, 2, 3}, kBySample) / 42;
    trainer.emplace(
        model, mesh, Sgd{.lr = options.lr}, [this](const Batch& b) { return mse_loss(model(b.tokens), b.targets); },
        TrainerOptions{.micro_batch = options.micro_batch, .poison_memory = true});
  }

  /// The loss and gradient norm of each.
  std::vector<double> steps(int count) {
    std::vector<double> results;
    for (int i = 0; i < count; ++i) {
      const StepResult result = trainer->step(batch);
      results.insert(results.end(), {result.loss, result.grad_norm});
    }
    return results;
  }

  Noisy model;
  Batch batch;
  std::optional<Trainer> trainer;
};

TEST_P(DropoutOp, AReplayedStepDrawsNewMasksAndEvaluationNone) {
  on_one_device([](const DeviceMesh& mesh) {
    NoisyRun noisy(mesh, {.lr = 0}), quiet(mesh, {.probability = 0, .lr = 0});
    const std::vector<double> results = noisy.steps(3);
    EXPECT_EQ(std::set(results.begin(), results.end()).size(), results.size());
    EXPECT_EQ(noisy.trainer->evaluate(noisy.batch).loss, quiet.steps(1)[0]);
  });
}

TEST_P(DropoutOp, TrainingIsTheSameOnAnyMeshAndWithAnyMicroBatch) {
  std::vector<double> expected;
  on_one_device([&](const DeviceMesh& mesh) { expected = NoisyRun(mesh).steps(2); });
  for (const auto& [shape, micro_batch] : {std::pair{"dp=1", 2}, {"dp=2", 0}, {"dp=3", 1}, {"pp=2,dp=2", 1}}) {
    on_mesh(parse_mesh_shape(shape), [&, micro_batch = micro_batch](const DeviceMesh& mesh) {
      EXPECT_THAT(NoisyRun(mesh, {.micro_batch = micro_batch}).steps(2),
                  ::testing::Pointwise(::testing::DoubleNear(1e-5), expected));
    });
  }
}

TEST_P(DropoutOp, RecomputeGivesTheSameBits) {
  on_mesh({{"dp", 2}}, [](const DeviceMesh& mesh) {
    const std::vector<double> expected = NoisyRun(mesh).steps(2);
    EXPECT_EQ(NoisyRun(mesh, {.recomputed = Recompute::block}).steps(2), expected);
    EXPECT_EQ(NoisyRun(mesh, {.recomputed = Recompute::cheap}).steps(2), expected);
  });
}

TEST_P(DropoutOp, ResumesExactlyFromTheStateDict) {
  on_mesh({{"dp", 2}}, [](const DeviceMesh& mesh) {
    NoisyRun first(mesh), second(mesh);
    first.steps(2);
    const StateDict saved = first.trainer->state_dict();
    for (const auto& [name, to] : second.trainer->state_dict())
      emit_copy(mesh, saved.at(name).to_local(), write_to(to.to_local()));
    second.model.refresh();
    EXPECT_EQ(second.steps(2), first.steps(2));
  });
}

}  // namespace
}  // namespace weft::testing
