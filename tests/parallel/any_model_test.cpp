// Models that are written as a user might write them, with default options.

#include "tests/parallel/small_model.h"
#include "tests/support/devices.h"
#include "tests/support/errors.h"
#include "tests/support/scratch.h"
#include "tests/support/values.h"
#include "weft/weft.h"

namespace weft::testing {

using namespace detail;

namespace {

WEFT_DEVICE_SUITE(AnyModel);

int lines_with(const std::string& listing, const std::string& start) {
  int count = 0;
  for (size_t at = 0; at < listing.size(); at = listing.find('\n', at) + 1)
    count += listing.substr(at).starts_with(start);
  return count;
}

TEST_P(AnyModel, RecomputeMayBeginWithACollective) {
  const auto loss = [](const Small& model, const Batch& batch) {
    return cross_entropy(model.head(model.gathering(model(batch.tokens))), batch.targets);
  };
  const auto plan = [](Small& model, const DeviceMesh& /*mesh*/) { recompute(model.gathering); };
  expect_one_devices_step({{"dp", 2}}, {loss, plan}, launch_options());
}

TEST_P(AnyModel, AGatheredTensorMayBeBothOperandsOrBeUsedAgainUnderAsyncTp) {
  const auto loss = [](const Small& model, const Batch& batch) {
    const DTensor x = gelu(model.embed(flatten(batch.tokens)));
    const DTensor g = x.redistribute(x.mesh(), {Replicate{}});
    const DTensor logits = model.head(x) + model.head(x) * sum(gelu(model.mix(x))) / 64;
    return Loss{cross_entropy(linear(g, g), batch.targets).sum + cross_entropy(logits, batch.targets).sum,
                scalar(x.mesh(), 8)};
  };
  const auto plan = [](Small& model, const DeviceMesh& mesh) {
    parallelize_module(model, mesh, {{"mix", ColwiseParallel{}}, {"head", ColwiseParallel{}}});
  };
  const Stepped stepped =
      expect_one_devices_step({{"dp", 3}}, {loss, plan, {.async_tp = AsyncTp::always}}, launch_options());
  EXPECT_EQ(lines_with(stepped.listing, "start all_to_all"), 4) << "two exchanges each way serve all three products";
}

TEST(AnyModelOnCpu, ARankWithNoSamplesStillJoinsTheCollectivesBehindAnAttentionMask) {
  const auto loss = [](const Small& model, const Batch& batch) {
    const DTensor x = model(batch.tokens), lengths = full(x.mesh(), {2}, -4) + sum(batch.tokens >= 0);
    const DTensor mixed = attention(x, x, x, {.seq = 3, .head_dim = 4, .end_key = lengths});
    return linear_cross_entropy(mixed, model.head, batch.targets);
  };
  expect_one_devices_step({{"dp", 3}}, {.loss = loss, .samples = 2, .seq = 3});
}

TEST(AnyModelOnCpu, ATensorThatOneRankKeepsChangesNoCollective) {
  for (const Recompute what : {Recompute::none, Recompute::block}) {
    launch({{"dp", 1}, {"tp", 2}}, kOnCpu, [&](const DeviceMesh& mesh) {
      const auto step = [&](bool keeps) {
        Llama model({.vocab_size = 32,
                     .hidden_size = 8,
                     .intermediate_size = 8,
                     .layers = 2,
                     .heads = 2,
                     .kv_heads = 2,
                     .head_dim = 4});
        parallelize_llama(model, mesh, {.recompute = what});
        std::vector<DTensor> kept;
        for (Module* module : std::initializer_list<Module*>{&model.layers[0].input_layernorm, &model.layers[0].mlp}) {
          module->add_hook([&](const DTensor& x, const Module::Forward& forward) {
            Module::Outputs outputs = forward(x);
            if (keeps) kept.push_back(outputs[0]);
            return outputs;
          });
        }
        Trainer trainer(model, mesh, Sgd{}, [&](const Batch& b) { return model.loss(b.tokens, b.targets); });
        const Batch batch = counting_batch(mesh["dp"], 2, 4);
        const double recorded = trainer.step(batch).grad_norm;
        model.loss(batch.tokens, batch.targets).sum.backward();
        return std::pair{recorded, whole(model.embed_tokens.weight.grad())};
      };
      const auto expected = step(false);
      EXPECT_EQ(step(mesh.rank() == 0), expected);
    });
  }
}

TEST(AnyModelOnCpu, TheFusedHeadMakesItsLogitsOnceWhateverIsAddedToItsLoss) {
  using Combine = std::function<DTensor(const Loss&, const DTensor&)>;
  const auto plan = [](Small& model, const DeviceMesh& mesh) {
    parallelize_module(model, mesh["tp"], {{"head", ColwiseParallel{}}});
    fully_shard(model, mesh["dp"]);
  };
  const auto logits_made = [&](const Combine& combine) {
    const auto loss = [&](const Small& model, const Batch& batch) {
      const DTensor x = model(batch.tokens);
      const Loss head = linear_cross_entropy(x, model.head, batch.targets);
      return Loss{combine(head, x), head.count};
    };
    return lines_with(expect_one_devices_step({{"dp", 2}, {"tp", 2}}, {loss, plan}).listing, "head in");
  };
  EXPECT_EQ(logits_made([](const Loss& head, const DTensor&) { return head.sum; }), 1);
  EXPECT_EQ(logits_made([](const Loss& head, const DTensor& x) { return head.sum + sum(x * x) * 0.01F; }), 1);
  EXPECT_EQ(logits_made([](const Loss& head, const DTensor& x) { return mean(x) + 0.5F * head.mean(); }), 1);
  EXPECT_EQ(logits_made([](const Loss& head, const DTensor&) { return head.sum * head.sum; }), 2)
      << "here the gradient depends on the loss";
}

TEST(AnyModelOnCpu, OneRankMayLogTheFusedLoss) {
  launch({{"dp", 2}}, kOnCpu, [](const DeviceMesh& mesh) {
    Small model;
    const Tensor logged = Tensor::zeros(mesh.device(), {}, DType::f32);
    Trainer trainer(model, mesh, Sgd{}, [&](const Batch& batch) {
      Loss loss = plain_loss(model, batch);
      const Tensor total = loss.sum.full_tensor();
      if (mesh.rank() == 0) emit_copy(mesh, total, write_to(logged));
      return loss;
    });
    const double loss = trainer.step(counting_batch(mesh, 4, 2)).loss;
    EXPECT_NEAR(logged.values()[0], mesh.rank() == 0 ? 8 * loss : 0, 1e-5);
  });
}

TEST(AnyModelOnCpu, WeightsThatTheLossDoesNotReachAreNotDecayed) {
  launch({{"pp", 2}}, kOnCpu, [](const DeviceMesh& mesh) {
    const auto expect_unchanged = [&](Small& model, const Parameter& weight, const LossFunction& loss) {
      Trainer trainer(model, mesh, Sgd{.lr = 1, .weight_decay = 0.5}, loss);
      const Floats before = whole(weight.master());
      EXPECT_TRUE(trainer.step(counting_batch(mesh.slice({}), 4, 2)).updated);
      EXPECT_EQ(whole(weight.master()), before);
    };
    Small projected, cut;
    expect_unchanged(projected, projected.mix.weight, [&](const Batch& batch) {
      return cross_entropy(project(projected.embed(batch.tokens), {projected.mix, projected.head})[1], batch.targets);
    });
    split_stages(cut, mesh, {.cuts = {"mix"}});
    expect_unchanged(cut, cut.embed.weight, [&](const Batch& batch) {
      return linear_cross_entropy(cut(batch.tokens).detach(), cut.head, batch.targets);
    });
    Small tied;
    tied.head.weight = tied.embed.weight;
    split_stages(tied, mesh, {.cuts = {"mix"}});
    expect_unchanged(tied, tied.embed.weight, [&](const Batch& batch) {
      const DTensor x = tied.mix(tied.embed(flatten(batch.tokens)).detach());
      return mse_loss(x, slice(tied.head(x), 1, 0, 8).detach());
    });
  });
}

TEST(AnyModelOnCpu, RecomputeMayBeNestedInCheapRecompute) {
  struct Scores : Layer<Scores> {
    DTensor forward(const DTensor& x) const { return matmul(softmax(linear(x, x) * 0.25F), x); }
  };
  const auto loss = [](const Small& model, const Batch& batch) {
    Scores inner, outer;
    recompute(inner, Recompute::block);
    recompute(outer, Recompute::cheap);
    const Module::Outputs mixed =
        outer.call(model(batch.tokens), [&](const DTensor& x) { return Module::Outputs{model.mix(inner(x))}; });
    return cross_entropy(model.head(mixed[0]), batch.targets);
  };
  const auto plain = [](const Small& model, const Batch& batch) {
    return cross_entropy(model.head(model.mix(Scores()(model(batch.tokens)))), batch.targets);
  };
  const Job job{.loss = loss, .options = {.poison_memory = true}};
  EXPECT_EQ(step_on({{"dp", 2}}, job).result.grad_norm, step_on({{"dp", 2}}, {plain}).result.grad_norm);
}

TEST(AnyModelOnCpu, RecomputeDoesNotRepeatSendsAndRefusesAReadAfterTheUpdate) {
  launch({{"dp", 2}}, kOnCpu, [](const DeviceMesh& mesh) {
    Small model;
    DTensor kept;
    model.mix.add_inner_hook([&](const DTensor& x, const Module::Forward& forward) {
      Tensor passed = x.to_local();
      if (mesh.rank() == 1) passed = Tensor::empty(mesh.device(), passed.shape(), passed.dtype());
      const TensorTransfer transfer{
          mesh.rank() == 0 ? passed : Tensor{}, mesh.rank() == 1 ? passed : Tensor{}, {passed.size()}};
      emit_collective(mesh, mesh.rank() == 0 ? Collective::Kind::send : Collective::Kind::receive, {&transfer, 1},
                      1 - mesh.rank());
      kept = forward(gelu(x * DTensor(passed, mesh, x.shape(), x.layout())))[0];
      return Module::Outputs{gelu(kept)};
    });
    Gathering whole_model;
    recompute(whole_model);
    materialize(model, mesh);
    const DTensor ids = counting_batch(mesh, 4, 1).tokens;
    const auto gradient = [&](bool recomputed) {
      const auto forward = [&](const DTensor& input) { return Module::Outputs{model(input)}; };
      model.mix.weight.zero_grad();
      sum((recomputed ? whole_model.call(ids, forward) : forward(ids))[0]).backward();
      return whole(model.mix.weight.grad());
    };
    EXPECT_EQ(gradient(true), gradient(false));
    whole_model.call(ids, [&](const DTensor& input) { return Module::Outputs{model(input)}; });
    Optimizer(model, Sgd{}).step();
    EXPECT_TRUE(fails_with({"recompute", "weights have changed"}, [&] { kept.full_tensor(); }));
  });
}

TEST(AnyModelOnCpu, AReplayedStepLeavesNoGradientBehind) {
  launch({{"dp", 1}}, kOnCpu, [](const DeviceMesh& mesh) {
    Small model;
    Trainer trainer(model, mesh, Sgd{.lr = 0}, [&](const Batch& batch) { return plain_loss(model, batch); });
    const Batch batch = counting_batch(mesh, 2, 3);
    std::vector<Floats> gradients;
    for (int i = 0; i < 2; ++i) {
      trainer.step(batch);
      EXPECT_FALSE(model.head.weight.grad());
      plain_loss(model, batch).mean().backward();
      gradients.push_back(whole(model.head.weight.grad()));
    }
    EXPECT_EQ(gradients[0], gradients[1]);
  });
}

TEST(AnyModelOnCpu, WeightsThatAreLoadedOrWrittenAreUsedWithoutARefresh) {
  const Scratch folder;
  launch({{"dp", 2}}, kOnCpu, [&](const DeviceMesh& mesh) {
    const Batch batch = counting_batch(mesh, 2, 3);
    Small model;
    fully_shard(model, mesh);
    Trainer trainer(model, mesh, AdamW{.lr = 0.1}, [&](const Batch& b) { return plain_loss(model, b); },
                    {.dtype = DType::bf16});
    Checkpointer checkpoints(mesh, folder / "run");
    checkpoints.save(1, trainer.state_dict());
    checkpoints.wait();
    const double first = trainer.step(batch).loss;
    EXPECT_LT(plain_loss(model, batch).mean().item(), first - 0.1);

    load_state(checkpoints.latest()->tensors(), trainer.state_dict());
    EXPECT_NEAR(plain_loss(model, batch).mean().item(), first, 1e-6);
    const Tensor head = model.head.weight.master().to_local();
    head.set_values(Floats(head.size()));
    EXPECT_NEAR(trainer.evaluate(batch).loss, std::log(32), 1e-6);
  });
}

TEST(AnyModelOnCpu, SoAreThoseOfAnotherModelThatTheLossUses) {
  launch({{"dp", 1}}, kOnCpu, [](const DeviceMesh& mesh) {
    Small student, teacher;
    teacher.freeze();
    materialize(teacher, mesh, {.dtype = DType::bf16, .seed = 1});
    Trainer trainer(student, mesh, Sgd{.lr = 0},
                    [&](const Batch& b) { return mse_loss(student(b.tokens), teacher(b.tokens)); },
                    {.dtype = DType::bf16});
    const Batch batch = counting_batch(mesh, 2, 3);
    EXPECT_GT(trainer.step(batch).loss, 0.1);
    for (const auto& [name, weight] : teacher.state_dict())
      weight.to_local().set_values(whole(student.state_dict()[name]));
    EXPECT_EQ(trainer.step(batch).loss, 0);
  });
}

struct TwoOutputs : Layer<TwoOutputs> {
  Linear a{4, 2}, b{4, 3};
  TwoOutputs() { register_modules({{"a", a}, {"b", b}}); }
  std::vector<DTensor> forward(const DTensor& x) const { return project(x, {a, b}); }
};

TEST(AnyModelOnCpu, AForwardMayReturnAVectorAndAHookMustReturnAsManyAsAnArrayHolds) {
  launch({{"dp", 1}}, kOnCpu, [](const DeviceMesh& mesh) {
    TwoOutputs model;
    materialize(model, mesh);
    const DTensor x = spread(mesh, {1, 4}, counting(4), {Replicate{}});
    EXPECT_EQ(whole(model(x).at(1)), whole(model.b(x)));
    model.b.add_hook([](const DTensor& input, const Module::Forward&) { return Module::Outputs{input, input}; });
    EXPECT_TRUE(fails_with({"hook of \"b\" returned 2"}, [&] { model(x); }));
  });
}

TEST(AnyModelOnCpu, CountsAreExactPastWhatAFloatHolds) {
  launch({{"dp", 2}}, kOnCpu, [](const DeviceMesh& mesh) {
    Linear model(1, 1);
    const Tensor each = Tensor::from_values(mesh.device(), {}, std::vector<int32_t>{17'000'001 + 2 * mesh.rank()});
    const auto loss = [&](const Batch& batch) {
      return Loss{sum(model(batch.tokens)), DTensor::from_local(each, mesh, {Partial{}})};
    };
    const DTensor ones = spread(mesh, {6, 1}, Floats(6, 1), {kBySample});
    EXPECT_EQ(Trainer(model, mesh, Sgd{}, loss, {.micro_batch = 1}).step({ones, ones}).count, 3 * 34'000'004);
  });
}

}  // namespace
}  // namespace weft::testing
