#include "tests/rpc/workers.h"
#include "weft/fsdp/fully_shard.h"
#include "weft/kernels/cpu/simd.h"
#include "weft/nn/gemm_dtype.h"
#include "weft/nn/layers.h"

namespace weft::rpc {
namespace {

using testing::close_to;
using testing::whole;

constexpr int64_t kWidth = 6;

/// It uses a weight twice, and multiplies by two weights at once.
struct Stage : Layer<Stage> {
  Linear gate{kWidth, kWidth, {.deviation = 0.5}}, up{kWidth, kWidth, {.bias = true, .deviation = 0.5}};

  Stage() { register_modules({{"gate", gate}, {"up", up}}); }
  DTensor forward(const DTensor& x) const { return tanh(up(project_swiglu(x, gate, up))); }
};

/// The same as a hosted one with that seed, in one process.
struct LocalStage : Stage {
  LocalStage(const DeviceMesh& mesh, uint64_t seed) { materialize(*this, mesh, {.seed = seed}); }
};

const Function make_stage("make_stage", [](Worker& worker, uint64_t seed) {
  return host(worker, std::make_shared<Stage>(), {.seed = seed});
});

DTensor input(const DeviceMesh& mesh, uint64_t seed, Placement placement = Replicate{}) {
  const Floats values = testing::Draws(seed).integers(5 * kWidth);
  return (testing::spread(mesh, {5, kWidth}, values, {placement}) / 9.0F).detach(true);
}

/// Also clears the local ones.
void expect_same_gradients(const RemoteModule& remote, const Gradients& gradients, const Module& local) {
  const StateDict found = remote.get_gradients(gradients);
  ASSERT_EQ(found.size(), local.named_parameters().size());
  for (const auto& [name, parameter] : local.named_parameters()) {
    EXPECT_TRUE(close_to(whole(found.at(name)), whole(parameter.grad()), 1e-5)) << name << " on " << remote.owner();
    parameter.zero_grad();
  }
}

WEFT_DEVICE_SUITE(AutogradOnDevices);

TEST_P(AutogradOnDevices, AModelSplitOverThreeWorkersHasTheGradientsOfOneProcess) {
  const auto model = [](const auto& a, const auto& b, const auto& c, const DTensor& x) {
    const DTensor hidden = b(x);
    return sum(c(a(hidden) + x) * b(hidden));
  };
  const auto body = [&](Worker& worker) {
    const RemoteModule a = worker.remote("w0", make_stage, 0), b = worker.remote("w1", make_stage, 1),
                       c = worker.remote("w2", make_stage, 2);
    const LocalStage local_a(worker.mesh(), 0), local_b(worker.mesh(), 1), local_c(worker.mesh(), 2);
    const DTensor x = input(worker.mesh(), 1), local_x = input(worker.mesh(), 1);
    const Gradients gradients = backward(worker, model(a, b, c, x));
    model(local_a, local_b, local_c, local_x).backward();

    EXPECT_TRUE(close_to(whole(x.grad()), whole(local_x.grad()), 1e-5));
    expect_same_gradients(a, gradients, local_a);
    expect_same_gradients(b, gradients, local_b);
    expect_same_gradients(c, gradients, local_c);
  };
  on_first_of_three({make_stage}, body, {.launch = launch_options(), .timeout = kPatient.timeout});
}

TEST(Autograd, GradientsFlowThroughReferencesAndNestedCallsAndPastUnusedResults) {
  const Function squash("squash", [](const DTensor& x) { return tanh(x); });
  const Function both("both", [&](Worker& worker, const RRef<DTensor>& shared, const DTensor& y) {
    return std::pair(shared.to_here() * worker.rpc_sync("w0", squash, y), exp(y));
  });
  on_first_of_three({squash, both}, [&](Worker& worker) {
    const DTensor x = input(worker.mesh(), 1), local_x = input(worker.mesh(), 1);
    const DTensor square = x * x;
    const RRef<DTensor> shared = worker.remote("w1", squash, square);
    const DTensor unused = worker.rpc_sync("w2", squash, square);
    const auto [used, also_unused] = worker.rpc_sync("w2", both, shared, square);
    const DTensor loss = sum(used + shared.to_here() * x);
    EXPECT_TRUE(fails_with({"came from worker \"w1\"", "rpc::backward"},
                           [&] { sum(worker.rpc_sync("w1", squash, x)).backward(); }));
    backward(worker, loss);

    const DTensor squashed = tanh(local_x * local_x);
    sum(squashed * squashed + squashed * local_x).backward();
    EXPECT_TRUE(close_to(whole(x.grad()), whole(local_x.grad()), 1e-5));
    EXPECT_TRUE(fails_with({"has been run already"}, [&] { backward(worker, sum(unused)); }));
  });
}

TEST(Autograd, ALongChainOfCallsHoldsNoStack) {
  const Function same("same", [](const DTensor& x) { return x; });
  on_first_of_three({same}, [&](Worker& worker) {
    const DTensor x = scalar(worker.mesh(), 1).detach(true);
    DTensor y = x;
    for (int i = 0; i < 300; ++i) y = worker.rpc_sync("w1", same, y);
    backward(worker, y * 3);
    EXPECT_EQ(x.grad().item(), 3);
  });
}

TEST(Autograd, PassesAtOnceKeepTheirGradientsApart) {
  const Function run_pass("run_pass", [](Worker& worker, const RemoteModule& a, const RemoteModule& b, uint64_t seed) {
    return backward(worker, sum(a(b(a(input(worker.mesh(), seed))))));
  });
  on_first_of_three({make_stage, run_pass}, [&](Worker& worker) {
    const RemoteModule a = worker.remote("w1", make_stage, 1), b = worker.remote("w2", make_stage, 2);
    std::vector<Future<Gradients>> passes(6);
    for (int seed = 0; seed < 6; ++seed)
      passes[seed] = worker.rpc_async(fmt::format("w{}", seed % 3), run_pass, a, b, seed);
    const LocalStage local_a(worker.mesh(), 1), local_b(worker.mesh(), 2);
    Gradients all;
    for (int seed = 0; const Gradients& pass : wait_all(passes)) {
      sum(local_a(local_b(local_a(input(worker.mesh(), seed++))))).backward();
      expect_same_gradients(a, pass, local_a);
      all += pass;
    }
    expect_same_gradients(b, all, local_b);
  });
}

TEST(Autograd, ASumOfPassesTakesTheMemoryOfOneAndLeavesItsTermsAlone) {
  const Function objects("objects", [](Worker& worker) { return worker.usage().owned_objects; });
  on_first_of_three({make_stage, objects}, [&](Worker& worker) {
    const RemoteModule remote = worker.remote("w1", make_stage, 1);
    const LocalStage local(worker.mesh(), 1);
    const Gradients first = backward(worker, sum(remote(input(worker.mesh(), 0))));
    Gradients all = first;
    for (int seed = 1; seed < 30; ++seed) all += backward(worker, sum(remote(input(worker.mesh(), seed))));
    all += all;
    for (int seed = 0; seed < 30; ++seed) (2 * sum(local(input(worker.mesh(), seed)))).backward();
    expect_same_gradients(remote, all, local);
    sum(local(input(worker.mesh(), 0))).backward();
    expect_same_gradients(remote, first, local);
    EXPECT_LT(worker.rpc_sync("w1", objects), 10);
  });
}

struct SignDescent {
  void update(ParameterUpdate& parameter) const {
    parameter.weight = parameter.weight - parameter.lr * sign(parameter.grad);
  }
  double lr;
};

TEST(Autograd, UpdatesMatchOneProcessAndSpareThePassesInFlight) {
  on_first_of_three({make_stage, optimizer_function<SignDescent>()}, [](Worker& worker) {
    const auto train_with = [&](const auto& rule) {
      const RemoteModule remote = worker.remote("w1", make_stage, 1), idle = worker.remote("w2", make_stage, 2);
      const DistributedOptimizer optimizer({remote, idle, remote}, rule);
      const LocalStage local(worker.mesh(), 1), before(worker.mesh(), 1);
      Optimizer local_optimizer(local, rule, {.clip = INFINITY});
      const DTensor x = input(worker.mesh(), 1), early = sum(remote(x));
      for (const double lr : {0.1, 0.05}) {
        optimizer.set_learning_rate(lr);
        optimizer.step(backward(worker, sum(remote(x))));
        local_optimizer.set_learning_rate(lr);
        sum(local(x)).backward();
        local_optimizer.step();
      }
      const StateDict weights = remote.state_dict();
      for (const auto& [name, weight] : local.state_dict()) {
        EXPECT_TRUE(close_to(whole(weights.at(name)), whole(weight), 1e-5)) << name;
      }
      sum(before(x)).backward();
      expect_same_gradients(remote, backward(worker, early), before);

      EXPECT_TRUE(fails_with({"no parameter \"down\""}, [&] { idle.load_state_dict({{"down", x}}); }));
      EXPECT_FALSE(close_to(whole(idle(x)), whole(local(x)), 1e-5));
      idle.load_state_dict(weights);
      EXPECT_TRUE(close_to(whole(idle(x)), whole(local(x)), 1e-5));
    };
    train_with(AdamW{});
    train_with(SignDescent{1});
  });
}

TEST(Autograd, AFrozenModuleMayBeHeldIn8Bits) {
  if (!weft::detail::cpu::has_vnni()) GTEST_SKIP() << "this CPU has neither AVX-512 VNNI nor AVX-VNNI";
  const Function make_frozen("make_frozen", [](Worker& worker, bool alone) {
    const auto stage = std::make_shared<Stage>();
    stage->freeze();
    set_gemm_dtype(*stage, GemmDType::int8, {.quantize_frozen = alone});
    return host(worker, stage, {.dtype = DType::bf16});
  });
  on_first_of_three({make_frozen}, [&](Worker& worker) {
    const RemoteModule rounded = worker.remote("w1", make_frozen, true), both = worker.remote("w2", make_frozen, false);
    const DTensor x = cast(input(worker.mesh(), 1), DType::bf16);
    EXPECT_EQ(whole(rounded(x)), whole(both(x)));
  });
}

TEST(Autograd, MuonArrivesWithItsSettings) {
  const Function copy("copy", [](const Muon& rule) { return rule; });
  on_first_of_three({copy, optimizer_function<Muon>()}, [&](Worker& worker) {
    const Muon rule{.momentum = 0.5, .steps = 3, .joined = {{"q", "k"}}}, back = worker.rpc_sync("w1", copy, rule);
    EXPECT_EQ(std::pair(back.settings(), back.joined), std::pair(rule.settings(), rule.joined));
  });
}

/// The server's module lies between two uses of the trainers' own.
void train_around_a_server(const MeshShape& trainers, const LaunchOptions& options, DeviceKind device) {
  const std::vector<Role> roles{Role("server").on_cpu(), {"trainer", trainers}};
  launch(roles, {make_stage}, {.launch = options, .timeout = kPatient.timeout}, [&](Worker& worker) {
    const bool is_server = worker.role() == "server";
    EXPECT_EQ(worker.mesh().device().kind(), is_server ? DeviceKind::cpu : device);
    if (is_server) return;
    const DeviceMesh& mesh = worker.mesh();
    const RemoteModule middle = worker.remote("server", make_stage, 1);
    Stage outer;
    fully_shard(outer, mesh["dp"]);
    materialize(outer, mesh);
    const DTensor hidden = outer(input(mesh["dp"], 1, Shard{0}));
    EXPECT_TRUE(fails_with({"dp=2", "rpc::to_local"}, [&] { middle(hidden); }));
    const DTensor rows = from_local(middle(to_local(worker, hidden)), mesh["dp"], {Shard{0}});
    const StateDict shares = middle.get_gradients(backward(worker, sum(outer(rows))));

    const LocalStage local_outer(worker.own_mesh(), 0), local_middle(worker.own_mesh(), 1);
    sum(local_outer(local_middle(local_outer(input(worker.own_mesh(), 1))))).backward();
    EXPECT_TRUE(close_to(whole(outer.up.weight.grad()), whole(local_outer.up.weight.grad()), 1e-5));
    EXPECT_TRUE(
        close_to(whole(from_local(shares.at("gate.weight"), mesh, std::vector<Placement>(mesh.ndim(), Partial{}))),
                 whole(local_middle.gate.weight.grad()), 1e-5));
  });
}

TEST_P(AutogradOnDevices, TrainersUseFsdpWhileTheyCallAServerOnTheCpu) {
  train_around_a_server({{"dp", 2}}, launch_options(), GetParam().device);
}

TEST(ReplicatedTrainers, ShareTheGradientOfTheirRows) {
  train_around_a_server({{"dp", 2}, {"tp", 3}}, kPatient.launch, DeviceKind::cpu);
}

}  // namespace
}  // namespace weft::rpc
