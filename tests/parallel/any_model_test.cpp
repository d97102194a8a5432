// Models that are written as a user might write them, with default options.

#include "tests/support/devices.h"
#include "tests/support/errors.h"
#include "tests/support/scratch.h"
#include "tests/support/values.h"
#include "weft/weft.h"

namespace weft::testing {

using namespace detail;

namespace {

WEFT_DEVICE_SUITE(AnyModel);

const LaunchOptions kOnCpu{.device = DeviceKind::cpu};

struct Gathering : Layer<Gathering> {
  DTensor forward(const DTensor& x) const { return gelu(x.redistribute(x.mesh()["dp"], {Replicate{}})); }
};

/// Embeds, mixes and predicts. Its tests choose the loss.
struct Small : Layer<Small> {
  Embedding embed{32, 8, {.deviation = 0.7F}};
  Gathering gathering;
  Linear mix{8, 8, {.deviation = 0.3F}}, head{8, 32, {.deviation = 0.3F}};
  Small() { register_modules({{"embed", embed}, {"gathering", gathering}, {"mix", mix}, {"head", head}}); }
  DTensor forward(const DTensor& ids) const { return mix(embed(flatten(ids))); }
};

Batch counting_batch(const DeviceMesh& data, int64_t samples, int64_t seq) {
  std::vector<int32_t> tokens(samples * seq), targets(tokens.size());
  for (int i = 0; i < std::ssize(tokens); ++i) std::tie(tokens[i], targets[i]) = std::pair{(5 * i + 1) % 32, i % 32};
  const auto spread_ids = [&](const std::vector<int32_t>& ids) {
    return distribute_tensor(Tensor::from_values(data.device(), {samples, seq}, ids), data,
                             std::vector<Placement>(data.ndim(), kBySample));
  };
  return {spread_ids(tokens), spread_ids(targets)};
}

struct Job {
  std::function<Loss(const Small&, const Batch&)> loss;
  std::function<void(Small&, const DeviceMesh&)> plan = [](Small& /*model*/, const DeviceMesh& /*mesh*/) {};
  TrainerOptions options;
  std::vector<std::string> data_axes{"dp"};
  int64_t samples = 8, seq = 1;
};

struct Stepped {
  StepResult result;
  size_t micro_batches = 0;
  std::string listing;
};

Stepped step_on(const MeshShape& shape, const Job& job, const LaunchOptions& options = kOnCpu) {
  Stepped stepped;
  launch(shape, options, [&](const DeviceMesh& mesh) {
    Small model;
    job.plan(model, mesh);
    Trainer trainer(model, mesh, Sgd{}, [&](const Batch& batch) { return job.loss(model, batch); }, job.options);
    const Batch batch = counting_batch(mesh.slice(job.data_axes), job.samples, job.seq);
    const Stepped own{trainer.step(batch), trainer.micro_batches(batch).size(),
                      to_string(trainer.segments(batch)[0].executable->program())};
    if (mesh.rank() + 1 == mesh.size()) stepped = own;
  });
  return stepped;
}

Stepped expect_one_devices_step(const MeshShape& shape, const Job& job, const LaunchOptions& options = kOnCpu) {
  MeshShape alone = shape;
  for (MeshAxis& axis : alone) axis.size = 1;
  const StepResult expected = step_on(alone, {job.loss, Job{}.plan, {}, job.data_axes, job.samples, job.seq}).result;
  Stepped stepped = step_on(shape, job, options);
  EXPECT_NEAR(stepped.result.loss, expected.loss, 2e-5 * std::abs(expected.loss));
  EXPECT_NEAR(stepped.result.grad_norm, expected.grad_norm, 2e-4 * expected.grad_norm);
  EXPECT_EQ(stepped.result.count, expected.count);
  return stepped;
}

Loss plain_loss(const Small& model, const Batch& batch) {
  return linear_cross_entropy(model(batch.tokens), model.head, batch.targets);
}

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

TEST(AnyModelOnCpu, SamplesKeepTheirTargetsAcrossACutWithTheBatchOnTwoAxes) {
  const auto plan = [](Small& model, const DeviceMesh& mesh) {
    fully_shard(model.embed, mesh["dp"]);
    fully_shard(model, mesh["dp"]);
    split_stages(model, mesh["pp"], {.cuts = {"mix"}});
  };
  for (const auto& axes : {std::vector<std::string>{"dp", "x"}, {"x", "dp"}}) {
    expect_one_devices_step({{"pp", 2}, {"dp", 2}, {"x", 2}}, {plain_loss, plan, {}, axes, 4, 3});
  }
}

TEST(AnyModelOnCpu, APipelineCutsTheBatchUnaskedOnlyIfThatLeavesTheLossAsItIs) {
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

TEST(AnyModelOnCpu, ATiedWeightGetsItsGradientWhereNoneCrossesTheCut) {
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

TEST(AnyModelOnCpu, RanksThatBothReceiveFirstAreRefusedBeforeTheStep) {
  const auto loss = [](const Small& model, const Batch& batch) {
    const DeviceMesh& mesh = batch.tokens.mesh();
    const Tensor x = Tensor::zeros(mesh.device(), {4}, DType::f32);
    emit_collective(mesh, Collective::Kind::receive, {{{{}, x, {4}}}}, 1 - mesh.rank());
    emit_collective(mesh, Collective::Kind::send, {{{x, {}, {4}}}}, 1 - mesh.rank());
    return plain_loss(model, batch);
  };
  EXPECT_TRUE(fails_with({"deadlock", "rank 0 waits to receive from rank 1"}, [&] { step_on({{"dp", 2}}, {loss}); }));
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
