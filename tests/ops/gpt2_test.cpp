#include <cstring>

#include "gpt2/changes.h"
#include "tests/ops/op_test.h"

namespace weft::testing {
namespace {

WEFT_OP_SUITE(Gpt2Example);

/// From the fixture that tests/fixtures/make_gpt2.py writes.
Floats stored(const std::string& name) {
  static const SafetensorsFile file("tests/fixtures/gpt2.safetensors");
  const SafetensorsFile::Entry& entry = file.entries.at(name);
  Floats values(product(entry.shape));
  std::memcpy(values.data(), file.file.window(entry.bytes.begin, entry.bytes.size()).data(), entry.bytes.size());
  return values;
}

void expect_pytorchs_step(const DeviceMesh& mesh, DType dtype, double loss_tolerance, double gradient_tolerance) {
  Gpt2 model({.vocab_size = 19, .positions = 9, .hidden_size = 12, .intermediate_size = 48, .layers = 2, .heads = 3});
  gpt2::cap_queries(model);
  parallelize_model(model, mesh);
  // This rule takes the gradient itself from each weight.
  Trainer trainer(model, mesh, Sgd{.lr = 1}, [&](const Batch& batch) { return model.loss(batch); },
                  {.dtype = dtype, .optimizer = {.clip = INFINITY}, .poison_memory = true});
  for (const auto& [name, parameter] : model.named_parameters()) parameter.assign(stored(name));
  const auto samples = [&](const Floats& values) {
    return id_tensor(mesh["dp"], {5, 7}, {values.begin(), values.end()}).redistribute(mesh["dp"], {kBySample});
  };

  const double loss = stored("loss")[0];
  EXPECT_NEAR(trainer.step({samples(stored("tokens")), samples(stored("targets"))}).loss, loss, loss_tolerance * loss);
  for (const auto& [name, weight] : model.state_dict()) {
    const Floats before = stored(name), after = weight.full_tensor().values(), expected = stored("grad/" + name);
    double error = 0, size = 0;
    for (size_t i = 0; i < expected.size(); ++i) {
      error += std::pow(before[i] - after[i] - expected[i], 2);
      size += std::pow(expected[i], 2);
    }
    // The floor is for the keys' biases, whose gradient is zero.
    EXPECT_LE(std::sqrt(error), gradient_tolerance * std::max(std::sqrt(size), 0.02)) << name;
  }
}

TEST_P(Gpt2Example, HasPyTorchsLossAndGradientsOnAnyMesh) {
  for (const char* shape : {"dp=2,tp=2", "dp=1,tp=1", "dp=3,tp=4"}) {
    on_mesh(parse_mesh_shape(shape),
            [](const DeviceMesh& mesh) { expect_pytorchs_step(mesh, DType::f32, 2e-5, 2e-4); });
    if (!on_cpu()) break;
  }
}

TEST_P(Gpt2Example, StaysCloseToThemInBf16) {
  on_mesh({{"dp", 1}, {"tp", 2}}, [](const DeviceMesh& mesh) { expect_pytorchs_step(mesh, DType::bf16, 5e-3, 5e-2); });
}

}  // namespace
}  // namespace weft::testing
