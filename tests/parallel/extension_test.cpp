// Extends models from outside. Of the library, this file includes only what is installed.

#include "tests/support/errors.h"
#include "tests/support/values.h"
#include "weft/weft.h"

namespace weft::testing {
namespace {

/// The sum over a stack of matrices of relu(x matrix), which no built-in style can split.
struct MatrixStack : Layer<MatrixStack> {
  MatrixStack(int64_t count, int64_t width) : matrices({count, width, width}, {.deviation = 0.4F}) {
    register_parameters({{"matrices", matrices}});
  }
  DTensor forward(const DTensor& x) const { return sum(relu(matmul(x, matrices.value())), {0}, false); }

  Parameter matrices;
};

void by_matrix(Module& module, const DeviceMesh& mesh) {
  for (const Parameter& parameter : module.own_parameters()) parameter.shard(mesh, {0});
  module.add_hook([mesh](const DTensor& x, const Module::Forward& forward) {
    return Module::Outputs{forward(x)[0].redistribute(mesh, {Replicate{}})};
  });
}

struct ClosedModel : Layer<ClosedModel> {
  ClosedModel() { register_modules({{"table", table}, {"middle", middle}, {"head", head}}); }
  DTensor forward(const DTensor& tokens) const { return head(middle(table(flatten(tokens)))); }

  Embedding table{7, 6, {.deviation = 1}};
  Linear middle{6, 6, {.deviation = 0.4F}}, head{6, 7, {.deviation = 0.4F}};
};

/// Gives the model's middle layer a gated side branch.
void add_branch(Module& model) {
  Module& middle = model.get_submodule("middle");
  const auto& stack = middle.add_module<MatrixStack>("stack", 3, 6);
  const Parameter gate = middle.add_parameter("gate", Parameter({6}, {.mean = 0.5F}));
  middle.add_hook([&stack, gate](const DTensor& x, const Module::Forward& forward) {
    return Module::Outputs{forward(x)[0] + stack(x) * gate.value()};
  });
}

/// The gradient of each weight, by name.
std::map<std::string, Floats> gradients_with_a_branch(const MeshShape& shape) {
  std::map<std::string, Floats> gradients;
  launch(shape, {.device = DeviceKind::cpu}, [&](const DeviceMesh& mesh) {
    ClosedModel model;
    add_branch(model);
    parallelize_module(model, mesh["tp"], {{"middle.stack", by_matrix}, {"head", ColwiseParallel{}}});
    fully_shard(model, mesh["dp"]);
    Trainer trainer(model, mesh, Sgd{.lr = 0.1, .momentum = 0.5},
                    [&](const Batch& batch) { return cross_entropy(model(batch.tokens), flatten(batch.targets)); });
    const auto ids = [&](const std::vector<int32_t>& values) {
      return distribute_tensor(Tensor::from_values(mesh.device(), {3, 2}, values), mesh["dp"], {kBySample});
    };
    trainer.step({ids({0, 1, 2, 3, 4, 5}), ids({6, 5, 1, 1, 0, 2})});

    const StateDict state = trainer.state_dict();
    if (mesh["tp"].size() > 1) {
      EXPECT_EQ(state.at("middle.stack.matrices").placement("tp"), Placement{Shard{0}});
    }
    for (const auto& [name, parameter] : model.named_parameters()) {
      const Floats values = whole(state.at("momentum/" + name));
      if (mesh.rank() == 0) gradients[name] = values;
    }
  });
  return gradients;
}

TEST(Extension, AnAttachedBranchUnderAUsersStyleTrainsAsOnOneDevice) {
  const auto expected = gradients_with_a_branch({{"dp", 1}, {"tp", 1}});
  const auto actual = gradients_with_a_branch({{"dp", 2}, {"tp", 2}});
  for (const char* name : {"middle.gate", "middle.stack.matrices"}) {
    EXPECT_GT(std::ranges::max(expected.at(name)), 0) << name;
  }
  for (const auto& [name, values] : expected) EXPECT_TRUE(close_to(actual.at(name), values, 1e-5)) << name;
}

TEST(Extension, AModuleOwnsWhatIsAttachedToIt) {
  struct Holder : Module {
    explicit Holder(std::shared_ptr<int> token) : token(std::move(token)) {}
    std::shared_ptr<int> token;
  };
  const auto token = std::make_shared<int>();
  {
    ClosedModel model;
    EXPECT_EQ(model.head.add_module<Holder>("holder", token).path(), "head.holder");
    EXPECT_EQ(token.use_count(), 2);
  }
  EXPECT_EQ(token.use_count(), 1);
}

TEST(Extension, MistakesAreNamed) {
  launch({{"tp", 2}}, {.device = DeviceKind::cpu}, [](const DeviceMesh& mesh) {
    ClosedModel model;
    EXPECT_TRUE(fails_with({"\"midle\"", "table, middle, head"}, [&] { model.get_submodule("midle"); }));
    EXPECT_TRUE(fails_with({"\"head\""}, [&] { model.add_module<Linear>("head", 2, 2); }));
    EXPECT_TRUE(fails_with({"\"weight\""}, [&] { model.head.add_parameter("weight", Parameter({2}, {})); }));
    EXPECT_TRUE(fails_with({"head.gate", "absent"}, [&] { model.head.add_parameter("gate", {}); }));
    EXPECT_TRUE(fails_with({"\"head\"", "empty"}, [&] { parallelize_module(model, mesh, {{"head", nullptr}}); }));
    fully_shard(model, mesh);
    EXPECT_TRUE(
        fails_with({"\"head\"", "then fully_shard"}, [&] { parallelize_module(model, mesh, {{"head", by_matrix}}); }));
  });
}

}  // namespace
}  // namespace weft::testing
