#include <gmock/gmock.h>

#include "tests/analysis/workloads.h"
#include "tests/support/devices.h"
#include "tests/support/errors.h"
#include "weft/analysis/sketch.h"
#include "weft/weft.h"

namespace weft::testing {

using namespace detail;

namespace {

using ::testing::HasSubstr;

WEFT_DEVICE_SUITE(Verify);

TEST_P(Verify, PassesRandomModelsMeshesAndOptions) {
  for_each_draw(GetParam().device == DeviceKind::cpu, [&](const MeshShape& shape, const LlamaRun& run) {
    const Verdict verdict = verify_step(shape, workload_of(run), {launch_options()});
    EXPECT_TRUE(verdict.agrees()) << to_string(verdict);
    EXPECT_GT(verdict.compared, 20U * run.config.layers);
  });
}

TEST(VerifyOnCpu, AllowsForTheRoundingOfBf16AndNoMoreThanItIsTold) {
  LlamaRun run;
  run.options.dtype = DType::bf16;
  const MeshShape mesh{{"dp", 2}, {"tp", 2}};
  const Verdict verdict = verify_step(mesh, workload_of(run), {{.device = DeviceKind::cpu}});
  EXPECT_TRUE(verdict.agrees()) << to_string(verdict);
  EXPECT_FALSE(verify_step(mesh, workload_of(run), {{.device = DeviceKind::cpu}, verdict.worst.error / 2}).agrees());
}

using CustomOp = std::function<DTensor(const DTensor&)>;

/// Multiplies each row by its sum, so a rank must have whole rows.
CustomOp scale_by_sum(const std::string& whole) {
  return [whole](const DTensor& x) {
    OpCall op("scale_by_sum", {.factors = "t d -> t d", .whole = whole}, {x});
    const Tensor sums = Tensor::empty(op.mesh().device(), {op.input(0).rows(), 1}, DType::f32);
    emit_sum(op.mesh(), op.input(0), write_to(sums));
    emit_map(op.mesh(), "scale", formulas::Multiply{}, {op.input(0), sums, write_to(op.output(0))});
    return op.finish([](OpBackward& back) { back.pass(0, back.grad()); })[0];
  };
}

/// Changes nothing, but its backward pass needs whole rows.
CustomOp spread_gradient(const std::string& whole) {
  return [whole](const DTensor& x) {
    OpCall op("spread_gradient", {.factors = "t d -> t d", .whole = whole}, {x});
    emit_copy(op.mesh(), op.input(0), write_to(op.output(0)));
    return op.finish([](OpBackward& back) {
      const Tensor sums = Tensor::empty(back.mesh().device(), {back.grad().rows(), 1}, DType::f32);
      emit_sum(back.mesh(), back.grad(), write_to(sums));
      emit_map(back.mesh(), "spread", formulas::Add{}, {back.grad(), sums, back.into(0)});
    })[0];
  };
}

/// A Llama with `custom` applied to the output of the second block's up_proj, which "tp" splits by column.
Verdict verify_with(const CustomOp& custom) {
  const auto workload = [&](const DeviceMesh& mesh, const StepFunction& step) {
    LlamaRank rank({}, mesh);
    rank.model.layers[1].mlp.up_proj.add_hook(
        [&](const DTensor& x, const Module::Forward& forward) { return Module::Outputs{custom(forward(x)[0])}; });
    step(rank.trainer, rank.batch(0));
  };
  return verify_step({{"dp", 2}, {"tp", 2}}, workload, {{.device = DeviceKind::cpu}});
}

/// Scales x by the index of the best of eight scores. The last two nearly tie, and on a mesh the earlier one wins.
CustomOp scale_by_choice(bool largest_on_a_mesh) {
  return [largest_on_a_mesh](const DTensor& x) {
    const bool alone = x.mesh().size() == 1;
    const DTensor ramp = cast(arange(x.mesh(), 8), DType::f32);
    const DTensor scores = minimum(ramp, alone ? 6.0001 : 6);
    return x * cast(topk(scores, 1, -1, alone || largest_on_a_mesh).indices, DType::f32);
  };
}

TEST(VerifyOnCpu, SettlesANearTieAsTheMeshDidAndNoOtherChoice) {
  const Verdict tied = verify_with(scale_by_choice(true));
  EXPECT_TRUE(tied.agrees()) << to_string(tied);
  const Verdict wrong = verify_with(scale_by_choice(false));
  EXPECT_FALSE(wrong.agrees());
  EXPECT_EQ(wrong.worst.op, "topk");
}

TEST(VerifyOnCpu, NamesTheOpWhoseSignatureIsWrong) {
  EXPECT_TRUE(verify_with(scale_by_sum("d")).agrees());
  const Verdict verdict = verify_with(scale_by_sum(""));
  ASSERT_FALSE(verdict.agrees());
  EXPECT_EQ(verdict.worst.op, "scale_by_sum");
  EXPECT_EQ(verdict.worst.tensor, "the output");
  EXPECT_EQ(verdict.worst.path, "layers.1.mlp.up_proj");
  EXPECT_THAT(verdict.worst.layout, HasSubstr("Shard(1) on tp"));
  EXPECT_THAT(to_string(verdict), HasSubstr("models/llama.cpp:"));
}

TEST(VerifyOnCpu, NamesTheOpWhoseSignatureIsWrongOnlyForItsGradient) {
  EXPECT_TRUE(verify_with(spread_gradient("d")).agrees());
  const Verdict verdict = verify_with(spread_gradient(""));
  ASSERT_FALSE(verdict.agrees());
  EXPECT_EQ(verdict.worst.op, "spread_gradient");
  EXPECT_EQ(verdict.worst.tensor, "the gradient of input 0");
}

TEST(VerifyOnCpu, FindsOneReplicaThatDiffersOrIsNotANumber) {
  for (const float factor : {1.01F, NAN}) {
    const Verdict verdict = verify_with([factor](const DTensor& x) {
      OpCall op("lopsided", {.factors = "t d -> t d", .whole = "td"}, {x});
      emit_map(op.mesh(), "scale", formulas::Affine{op.mesh().rank() == 3 ? factor : 1},
               {op.input(0), write_to(op.output(0))});
      return op.finish([](OpBackward& back) { back.pass(0, back.grad()); })[0];
    });
    EXPECT_FALSE(verdict.agrees());
    EXPECT_EQ(verdict.worst.op, "lopsided");
    EXPECT_EQ(verdict.worst.layout, "Replicate");
  }
}

TEST(VerifyOnCpu, RefusesAStepThatIsNotFiniteOnOneDevice) {
  EXPECT_TRUE(fails_with({"affine", "not finite"}, [] { verify_with([](const DTensor& x) { return x * NAN; }); }));
}

TEST(CountSketch, KeepsDistancesAndAddsUpOverShards) {
  const std::shared_ptr<Device> device = make_cpu_device();
  const Shape shape{4, 5, 60};
  std::vector<float> values(product(shape));
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i % 17);
  const Tensor tensor = Tensor::from_values(*device, shape, values);
  const CountSketch whole = CountSketch::of(*device, tensor.view(), shape, {{0, 4}, {0, 5}, {0, 60}});
  EXPECT_NEAR(whole.distance_to({}) / std::sqrt(whole.squares), 1, 0.25);

  CountSketch parts;
  for (const Range first : {Range{0, 1}, Range{1, 4}}) {
    for (const Range last : {Range{0, 7}, Range{7, 60}}) {
      parts += CountSketch::of(*device, tensor.slice(first).columns(last).view(), shape, {first, {0, 5}, last});
    }
  }
  EXPECT_EQ(parts.distance_to(whole), 0);
  parts.add(1000, 0.5);
  EXPECT_EQ(parts.distance_to(whole), 0.5);
}

}  // namespace
}  // namespace weft::testing
