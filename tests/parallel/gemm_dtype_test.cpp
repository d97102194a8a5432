// Products in 8 bits, in a model that a user might write.

#include "tests/support/allocations.h"
#include "tests/support/eight_bits.h"
#include "tests/support/errors.h"
#include "tests/support/scratch.h"
#include "tests/support/values.h"
#include "weft/weft.h"

namespace weft::testing {
namespace {

constexpr int64_t kMixerWidth = 40, kMixerClasses = 11;

/// Tokens choose their experts by their ids, so that no rounding changes a choice.
struct MixerBlock : Layer<MixerBlock> {
  MixerBlock() { register_modules({{"gate", gate}, {"up", up}, {"down", down}, {"experts", experts}}); }
  DTensor forward(const DTensor& x, const DTensor& choices) const {
    const DTensor y = down(project_swiglu(x, gate, up), x);
    return tanh(y + experts(y, choices, cast(choices, DType::f32) * 0.1F + 0.5F));
  }

  Linear gate{kMixerWidth, 67, {.bias = true, .deviation = 0.15F}},
      up{kMixerWidth, 67, {.bias = true, .deviation = 0.15F}};
  Linear down{67, kMixerWidth, {.deviation = 0.15F}};
  Experts experts{3, kMixerWidth, 21, 0.15F};
};

struct Mixer : Layer<Mixer> {
  Mixer() {
    for (int i = 0; i < 2; ++i) blocks.emplace_back();
    register_modules({{"embed", embed}, {"blocks", blocks}, {"head", head}});
  }
  DTensor forward(const DTensor& tokens) const {
    DTensor x = embed(flatten(tokens));
    for (const MixerBlock& block : blocks) x = block(x, reshape(tokens, {-1, 1}));
    return x;
  }

  Embedding embed{3, kMixerWidth, {.deviation = 1}};
  ModuleList<MixerBlock> blocks;
  Linear head{kMixerWidth, kMixerClasses, {.deviation = 0.3F}};
};

struct MixerJob {
  GemmDType format = GemmDType::none;
  Recompute recompute = Recompute::none;
  bool lora = false;
  bool quantize_frozen = false;
  bool ties_blocks = false;   ///< Whether they share a weight, which a pipeline's stages must then lend.
  bool reads_weight = false;  ///< Whether the loss also has a weight's squares.
};

struct MixerRank {
  MixerRank(const MixerJob& job, const DeviceMesh& mesh)
      : trainer(planned(job, mesh), mesh, Sgd{.lr = 0.01, .momentum = 0.5},
                [this, job](const Batch& inputs) {
                  const DTensor x = model(inputs.tokens);
                  Loss loss = linear_cross_entropy(x, model.head, inputs.targets);
                  if (job.reads_weight) {
                    const DTensor weight = cast(model.blocks[1].down.weight.value(), DType::f32);
                    loss.sum = loss.sum + sum(weight * weight);
                  }
                  return loss;
                },
                {.dtype = DType::bf16, .async_tp = AsyncTp::always, .poison_memory = true}) {
    Draws draws(1);
    const DeviceMesh data = data_mesh(mesh);
    for (const auto& [name, most] : {std::pair{"tokens", 2}, {"targets", kMixerClasses - 1}}) {
      std::vector<int32_t> ids(5 * 3);
      for (int32_t& id : ids) id = draws.between(0, most);
      batch.set(name, distribute_tensor(Tensor::from_values(mesh.device(), {5, 3}, ids), data,
                                        std::vector<Placement>(data.ndim(), kBySample)));
    }
  }

  Module& planned(const MixerJob& job, const DeviceMesh& mesh) {
    if (job.ties_blocks) model.blocks[1].down.weight = model.blocks[0].down.weight;
    if (job.lora) add_lora(model, {"blocks.**"}, {.rank = 2});
    set_gemm_dtype(model.blocks, job.format, {.quantize_frozen = job.quantize_frozen});
    if (mesh.has_axis("ep")) parallelize_module(model, mesh["ep"], {{"**.experts", ExpertParallel{}}});
    if (mesh.has_axis("tp")) {
      parallelize_module(model, mesh["tp"],
                         {{"embed", RowwiseParallel{.output = Shard{0}}},
                          {"**.gate", ColwiseParallel{}},
                          {"**.up", ColwiseParallel{}},
                          {"**.down", RowwiseParallel{.output = Shard{0}}},
                          {"**.experts", ExpertTensorParallel{}}});
    }
    for (MixerBlock& block : model.blocks) {
      recompute(block, job.recompute);
      if (mesh.has_axis("dp") && !job.ties_blocks) fully_shard(block, mesh["dp"]);
    }
    if (mesh.has_axis("dp")) fully_shard(model, mesh["dp"]);
    if (mesh.has_axis("pp")) split_stages(model, mesh["pp"], {.blocks = "blocks.*"});
    return model;
  }

  Mixer model;
  Trainer trainer;
  Batch batch;
};

/// The loss, and each gradient.
using MixerStep = std::map<std::string, Floats>;

class GemmDTypes : public EightBitTest {
 protected:
  static MixerStep step_of(const MixerJob& job, const MeshShape& shape = {{"one", 1}}) {
    MixerStep outcome;
    on_mesh(shape, [&](const DeviceMesh& mesh) {
      MixerRank rank(job, mesh);
      MixerStep own{{"loss", {static_cast<float>(rank.trainer.step(rank.batch).loss)}}};
      for (const auto& [name, momentum] : rank.trainer.optimizer().state_dict()) own[name] = whole(momentum);
      if (mesh.rank() == 0) outcome = own;
    });
    return outcome;
  }

  /// Each product is off by about 1% in int8 and 4% in fp8, and a gradient passes through a dozen.
  static void expect_near(const MixerStep& actual, const MixerStep& expected) {
    const double tolerance = on_cpu() ? 0.06 : 0.25;
    ASSERT_EQ(actual.size(), expected.size());
    for (const auto& [name, values] : expected) {
      double error = 0, norm = 0;
      for (size_t i = 0; i < values.size(); ++i) {
        error = std::hypot(error, actual.at(name)[i] - values[i]);
        norm = std::hypot(norm, values[i]);
      }
      EXPECT_LE(error, tolerance * norm) << name;
    }
  }
};
INSTANTIATE_TEST_SUITE_P(, GemmDTypes, ::testing::Values(kBackends[0], kBackends[1]),
                         ::testing::PrintToStringParamName());

TEST_P(GemmDTypes, GiveTheGradientsOfBf16UpToRoundingOnEveryMesh) {
  const MixerStep expected = step_of({}), rounded = step_of({format()});
  EXPECT_NE(rounded, expected);
  expect_near(rounded, expected);
  expect_near(step_of({format(), Recompute::cheap}, {{"dp", 2}, {"tp", 2}}), expected);
  if (!on_cpu()) return;
  EXPECT_EQ(step_of({format(), Recompute::block}), rounded);
  for (const MeshShape& mesh : {MeshShape{{"dp", 7}}, {{"tp", 3}}, {{"pp", 2}, {"dp", 2}, {"ep", 2}}}) {
    SCOPED_TRACE(to_string(mesh));
    expect_near(step_of({format(), Recompute::block}, mesh), expected);
  }
}

TEST_P(GemmDTypes, FsdpGathersHalfTheBytesDuringTheUnitBeforeAndChangesNoProduct) {
  EXPECT_EQ(step_of({format()}, {{"dp", 3}}).at("loss"), step_of({format()}, {{"replicate", 3}}).at("loss"));
  on_mesh({{"dp", 2}}, [](const DeviceMesh& mesh) {
    const auto gathered_before_the_first_product = [&](GemmDType type) {
      Linear first(512, 512), second(512, 512);
      for (Linear* layer : {&first, &second}) {
        set_gemm_dtype(*layer, type);
        fully_shard(*layer, mesh);
        materialize(*layer, mesh, {.dtype = DType::bf16, .initialize = false});
      }
      const DTensor x = spread(mesh, {2, 512}, Floats(1024), {Shard{0}}, DType::bf16);
      const Tensor out = Tensor::zeros(mesh.device(), {1, 512}, DType::bf16);
      const detail::Executable step(mesh.device(), mesh.device().recorder().record([&] {
        emit_copy(mesh, second(first(x)).to_local(), write_to(out));
      }));
      double bytes = 0;
      bool is_early = false;
      for (const Instruction& instruction : step.program()) {
        if (instruction.is_product()) break;
        is_early = instruction.phase == Instruction::Phase::start;
        if (instruction.asynchronous() && instruction.phase != Instruction::Phase::wait)
          bytes += instruction.communication()->bytes;
      }
      EXPECT_TRUE(is_early) << to_string(step.program());
      return bytes;
    };
    const double in_bf16 = gathered_before_the_first_product(GemmDType::none);
    EXPECT_EQ(gathered_before_the_first_product(format()), in_bf16 * (512 + 16) / 1024);
  });
}

TEST_P(GemmDTypes, OtherOpsStillReadAGatheredWeightExactly) {
  on_mesh({{"dp", 2}}, [](const DeviceMesh& mesh) {
    MixerRank rank({format()}, mesh), plain({}, mesh);
    const Parameter& weight = rank.model.blocks[0].down.weight;
    EXPECT_EQ(whole(weight.value()), whole(plain.model.blocks[0].down.weight.value()));
    EXPECT_TRUE(fails_with({"8 bits", "Parameter::value"}, [&] { tanh(weight.gemm_value()); }));
  });
  if (on_cpu())
    expect_near(step_of({.format = format(), .reads_weight = true}, {{"dp", 2}}), step_of({.reads_weight = true}));
}

TEST_P(GemmDTypes, HoldingAFrozenBaseIn8BitsChangesNothing) {
  MixerJob job{.format = format(), .recompute = Recompute::cheap, .lora = true};
  const MixerStep expected = step_of({.lora = true});
  for (const MeshShape& mesh : {MeshShape{{"dp", 2}, {"tp", 2}}, {{"one", 1}}, {{"pp", 2}, {"tp", 2}}}) {
    SCOPED_TRACE(to_string(mesh));
    job.ties_blocks = mesh[0].name == "pp";
    job.quantize_frozen = true;
    const MixerStep held = step_of(job, mesh);
    if (!job.ties_blocks) expect_near(held, expected);
    if (!on_cpu()) break;
    job.quantize_frozen = false;
    EXPECT_EQ(held, step_of(job, mesh));
  }
}

TEST_P(GemmDTypes, AWeightThatIsHeldIn8BitsTakesHalfTheMemoryAndLoadsButDoesNotSave) {
  const Scratch scratch;
  on_mesh({{"one", 1}}, [&](const DeviceMesh& mesh) {
    Linear plain(1008, 16), held(1008, 16);
    set_gemm_dtype(held, format(), {.quantize_frozen = true});
    for (Linear* layer : {&plain, &held}) {
      layer->freeze();
      materialize(*layer, mesh, {.dtype = DType::bf16, .initialize = layer == &plain});
    }
    EXPECT_EQ(held.weight.master().to_local().buffer()->quantized->buffer()->bytes, 16U * 1024);

    Checkpointer checkpoints(mesh, scratch / "run");
    checkpoints.save(1, plain.state_dict());
    checkpoints.wait();
    load_state(checkpoints.latest()->tensors(), held.state_dict());
    const Floats loaded = whole(held.weight.value());
    EXPECT_TRUE(close_to(loaded, whole(plain.weight.value()), on_cpu() ? 0.01 : 0.07));
    held.weight.assign(plain.weight.value() * 2);
    EXPECT_EQ(whole(held.weight.value() * 0.5F), loaded);
    EXPECT_TRUE(fails_with({"8 bits", "without_frozen"}, [&] { checkpoints.save(2, held.state_dict()); }));
  });
}

TEST_P(GemmDTypes, LaterStepsAllocateNothing) {
  if (!on_cpu()) GTEST_SKIP() << "the doubles of CUDA allocate";
  on_mesh({{"dp", 2}}, [](const DeviceMesh& mesh) {
    MixerRank rank({format()}, mesh);
    rank.trainer.step(rank.batch);
    const int64_t before = allocations_so_far();
    rank.trainer.step(rank.batch);
    EXPECT_EQ(allocations_so_far(), before);
  });
}

TEST(GemmDType, LeavesRoutersAloneAndNamesMistakes) {
  launch({{"one", 1}}, {.device = DeviceKind::cpu}, [](const DeviceMesh& mesh) {
    MixtureOfExperts mixture(4, 4, {.experts = 2, .top_k = 1});
    set_gemm_dtype(mixture, GemmDType::fp8);
    EXPECT_EQ(mixture.gate.weight.gemm_dtype(), GemmDType::none);
    EXPECT_TRUE(fails_with({"fp8", "CPU", "int8"}, [&] { materialize(mixture, mesh, {.dtype = DType::bf16}); }));
    set_gemm_dtype(mixture, GemmDType::int8);
    EXPECT_TRUE(fails_with({"bf16", "f32"}, [&] { materialize(mixture, mesh); }));
    materialize(mixture, mesh, {.dtype = DType::bf16});
    EXPECT_TRUE(fails_with({"before materialize"}, [&] { set_gemm_dtype(mixture, GemmDType::none); }));
    RmsNorm norm(4);
    EXPECT_TRUE(fails_with({"no Linear"}, [&] { set_gemm_dtype(norm, GemmDType::int8); }));
  });
}

}  // namespace
}  // namespace weft::testing
