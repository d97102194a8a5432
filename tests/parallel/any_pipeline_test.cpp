// Pipelines of models that are written as a user might write them, with default options.

#include "tests/parallel/small_model.h"
#include "tests/support/errors.h"
#include "tests/support/values.h"

namespace weft::testing {

using namespace detail;

namespace {

TEST(AnyPipeline, SamplesKeepTheirTargetsAcrossACutWithTheBatchOnTwoAxes) {
  const auto plan = [](Small& model, const DeviceMesh& mesh) {
    fully_shard(model.embed, mesh["dp"]);
    fully_shard(model, mesh["dp"]);
    split_stages(model, mesh["pp"], {.cuts = {"mix"}});
  };
  for (const auto& axes : {std::vector<std::string>{"dp", "x"}, {"x", "dp"}}) {
    expect_one_devices_step({{"pp", 2}, {"dp", 2}, {"x", 2}}, {plain_loss, plan, {}, axes, 4, 3});
  }
}

TEST(AnyPipeline, APipelineCutsTheBatchUnaskedOnlyIfThatLeavesTheLossAsItIs) {
  const auto micro_batches = [](const std::function<Loss(const Small&, const DTensor&, const Batch&)>& loss) {
    const Job job{[&](const Small& model, const Batch& batch) { return loss(model, model(batch.tokens), batch); },
                  [](Small& model, const DeviceMesh& mesh) { split_stages(model, mesh["pp"], {.cuts = {"mix"}}); }};
    return expect_one_devices_step({{"pp", 2}, {"dp", 1}}, job).micro_batches;
  };
  const auto with_extra = [&](const std::function<DTensor(const Small&, const DTensor&)>& extra) {
    return micro_batches([&](const Small& model, const DTensor& x, const Batch& batch) {
      const auto [total, count] = linear_cross_entropy(x, model.head, batch.targets);
      return Loss{total + extra(model, x), count};
    });
  };
  EXPECT_EQ(with_extra([](const Small&, const DTensor& x) { return sum(x * x) * 0.1F; }), 8U);
  EXPECT_EQ(micro_batches([](const Small&, const DTensor& x, const Batch&) { return mse_loss(x, gelu(x)); }), 8U);
  EXPECT_EQ(with_extra([](const Small&, const DTensor& x) { return mse_loss(x, gelu(x)).sum; }), 8U);
  EXPECT_EQ(
      with_extra([](const Small& model, const DTensor& x) { return sum(x * x) * mean(model.head.weight.value()); }),
      8U);
  const auto from_host = [](const DTensor& x, float value) {
    return DTensor::from_local(Tensor::from_values(x.mesh().device(), {}, Floats{value}), x.mesh()["dp"],
                               {Replicate{}});
  };
  EXPECT_EQ(with_extra([&](const Small&, const DTensor& x) { return sum(x * x * from_host(x, 0.5F)); }), 8U);

  EXPECT_EQ(with_extra([&](const Small&, const DTensor& x) { return sum(x * x * from_host(x, 1.0F / x.shape()[0])); }),
            1U);
  EXPECT_EQ(with_extra([](const Small&, const DTensor& x) {
              return sum(x * DTensor::from_local(sum(x, {0}).to_local(), x.mesh()["dp"], {Replicate{}}));
            }),
            1U);
  EXPECT_EQ(with_extra([](const Small&, const DTensor& x) { return sum(rotate(x, Rope(8, 100), x.shape()[0]) * x); }),
            1U);
  EXPECT_EQ(with_extra([](const Small&, const DTensor& x) { return sum(gelu(dropout(transpose(x), 0.5F))); }), 1U);
  EXPECT_EQ(with_extra([](const Small&, const DTensor& x) { return sum(softmax(linear(x, x)) * linear(x, x)); }), 1U);
  EXPECT_EQ(with_extra([](const Small&, const DTensor& x) { return mean(x * x); }), 1U);
  EXPECT_EQ(with_extra([](const Small&, const DTensor& x) { return sum(gelu(sum(x, {0}))); }), 1U);
  EXPECT_EQ(with_extra([](const Small&, const DTensor& x) { return sum(softmax(x, 0) * x); }), 1U);
  EXPECT_EQ(with_extra([](const Small& model, const DTensor&) { return sum(gelu(model.head.weight.value())); }), 1U);
  EXPECT_EQ(
      micro_batches([](const Small&, const DTensor& x, const Batch&) { return Loss{sum(x * x), scalar(x.mesh(), 1)}; }),
      1U);

  const auto with_sum_of = [&](DTensor (*terms)(const DTensor&)) {
    return with_extra([&](const Small&, const DTensor& x) { return sum(terms(x)); });
  };
  using X = const DTensor&;
  EXPECT_EQ(with_sum_of([](X x) { return where(x > 0, exp(x), 0) * arange(x.mesh(), 8) + clamp(x, 0); }), 8U);
  EXPECT_EQ(with_sum_of([](X x) { return gather(log_softmax(x), 1, topk(x, 2).indices) * max(x, 1, true).values; }),
            8U);
  EXPECT_EQ(
      with_sum_of([](X x) { return scatter_add(full(x.mesh(), x.shape(), 1.0), 1, full_like(x, 0, DType::i32), x); }),
      8U);
  EXPECT_EQ(with_sum_of([](X x) { return x * broadcast_to(arange(x.mesh(), 8), x.shape()); }), 8U);
  EXPECT_EQ(
      micro_batches([](const Small&, X x, const Batch& batch) { return Loss{sum(x * x), sum(batch.targets >= 2)}; }),
      8U);

  EXPECT_EQ(with_sum_of([](X x) { return max(x); }), 1U);
  EXPECT_EQ(with_sum_of([](X x) { return max(x, 0).values; }), 1U);
  EXPECT_EQ(with_sum_of([](X x) { return x * argmax(x, 0); }), 1U);
  EXPECT_EQ(with_sum_of([](X x) { return log_softmax(x, 0); }), 1U);
  EXPECT_EQ(with_sum_of([](X x) { return gather(x, 0, full(x.mesh(), {1, 8}, 0)); }), 1U);
  EXPECT_EQ(
      with_sum_of([](X x) { return scatter_add(full(x.mesh(), {1, 8}, 1.0), 0, full_like(x, 0, DType::i32), x); }), 1U);
  EXPECT_EQ(with_sum_of([](X x) { return sum(x, {1}) * arange(x.mesh(), x.shape()[0]); }), 1U);
  EXPECT_EQ(with_sum_of([](X x) { return x * sum(full(x.mesh(), x.shape(), 0.1)); }), 1U);
  EXPECT_EQ(with_sum_of([](X x) { return broadcast_to(sum(x, {1}, true), {x.shape()[0], x.shape()[0]}); }), 1U);
}

TEST(AnyPipeline, ATiedWeightGetsItsGradientWhereNoneCrossesTheCut) {
  const auto loss = [](const Small& model, const Batch& batch) {
    return linear_cross_entropy(model(batch.tokens).detach(), model.head, batch.targets);
  };
  const auto plan = [](Small& model, const DeviceMesh& mesh) {
    model.head.weight = model.embed.weight;
    split_stages(model, mesh["pp"],
                 {.cuts = mesh.size() > 1 ? std::vector<std::string>{"mix"} : std::vector<std::string>{}});
  };
  const StepResult expected = step_on({{"pp", 1}, {"dp", 1}}, {loss, plan}).result;
  EXPECT_NEAR(step_on({{"pp", 2}, {"dp", 1}}, {loss, plan}).result.grad_norm, expected.grad_norm, 1e-6);
}

TEST(AnyPipeline, RanksThatBothReceiveFirstAreRefusedBeforeTheStep) {
  const auto loss = [](const Small& model, const Batch& batch) {
    const DeviceMesh& mesh = batch.tokens.mesh();
    const Tensor x = Tensor::zeros(mesh.device(), {4}, DType::f32);
    emit_collective(mesh, Collective::Kind::receive, {{{{}, x, {4}}}}, 1 - mesh.rank());
    emit_collective(mesh, Collective::Kind::send, {{{x, {}, {4}}}}, 1 - mesh.rank());
    return plain_loss(model, batch);
  };
  EXPECT_TRUE(fails_with({"deadlock", "rank 0 waits to receive from rank 1"}, [&] { step_on({{"dp", 2}}, {loss}); }));
}

}  // namespace
}  // namespace weft::testing
