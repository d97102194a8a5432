// The examples against PyTorch, whose results tests/fixtures/make_examples.py has stored.

#include <cstring>

#include "examples/dpo.h"
#include "examples/encoder.h"
#include "examples/encoder_decoder.h"
#include "tests/support/devices.h"

namespace weft::testing {
namespace {

WEFT_DEVICE_SUITE(Examples);

const example::Sizes kExampleSizes{.vocabulary = 11, .positions = 7, .heads = 3, .head_dim = 4, .blocks = 2};

const SafetensorsFile& examples_fixture() {
  static const SafetensorsFile file("tests/fixtures/examples.safetensors");
  return file;
}

template <class Element>
std::vector<float> stored_as(const std::string& name) {
  const SafetensorsFile::Entry& entry = examples_fixture().entries.at(name);
  std::vector<Element> values(product(entry.shape));
  std::memcpy(values.data(), examples_fixture().file.window(entry.bytes.begin, entry.bytes.size()).data(),
              entry.bytes.size());
  std::vector<float> floats(values.size());
  std::ranges::transform(values, floats.begin(), [](Element value) {
    if constexpr (std::is_same_v<Element, float>) {
      return value;
    } else {
      return to_float(value);
    }
  });
  return floats;
}

void load_example(const Module& model, const std::string& prefix) {
  for (const auto& [name, parameter] : model.named_parameters())
    parameter.assign(stored_as<BFloat16>(fmt::format("{}/{}", prefix, name)));
}

/// Takes PyTorch's steps, and compares all that they report. The loss of a later one depends on every gradient.
void expect_pytorchs_steps(Trainer& trainer, const DeviceMesh& mesh, const std::string& prefix) {
  load_example(trainer.model(), prefix);
  Batch batch;
  for (const auto& [name, entry] : examples_fixture().entries) {
    if (!name.starts_with(prefix + "/batch/")) continue;
    const std::vector<float> floats = stored_as<float>(name);
    const std::vector<int32_t> ids(floats.begin(), floats.end());
    const Shape sample(entry.shape.begin() + 1, entry.shape.end());
    batch.set(name.substr(name.rfind('/') + 1), global_batch(mesh["dp"], {{"ids", sample, ids}})["ids"]);
  }
  for (size_t step = 0; step < 3; ++step) {
    const auto expect_near = [&](const std::string& name, double value, double tolerance) {
      const double expected = stored_as<float>(fmt::format("{}/steps/{}", prefix, name))[step];
      EXPECT_NEAR(value, expected, tolerance * std::abs(expected)) << name << " on " << to_string(mesh.shape());
    };
    const StepResult result = trainer.step(batch);
    expect_near("loss", result.loss, 2e-5);
    expect_near("grad_norm", result.grad_norm, 2e-4);
    EXPECT_GT(result.metrics.size(), 0U);
    for (const auto& [name, value] : result.metrics) expect_near(name, value, 2e-5);
  }
  if (mesh.has_axis("pp")) {
    EXPECT_GE(trainer.micro_batches(batch).size(), 4U) << "the pipeline should be kept busy";
  }
}

std::vector<MeshShape> example_meshes(bool all) {
  if (!all) return {{{"pp", 2}, {"dp", 1}}};
  return {{{"dp", 1}}, {{"dp", 2}, {"tp", 2}}, {{"dp", 3}}, {{"pp", 2}, {"dp", 2}}, {{"dp", 2}, {"cp", 2}}};
}

template <class Model, class... Arguments>
void expect_pytorchs_model(const DeviceMesh& mesh, const std::string& prefix, const std::string& blocks,
                           Arguments... arguments) {
  Model model(kExampleSizes, arguments...);
  example::parallelize(model, blocks, kExampleSizes, mesh);
  Trainer trainer(model, mesh, Sgd{.lr = 0.2}, [&](const Batch& batch) { return model.loss(batch); });
  expect_pytorchs_steps(trainer, mesh, prefix);
}

TEST_P(Examples, TheEncoderAgreesWithPyTorchOnAnyMesh) {
  for (const MeshShape& shape : example_meshes(launch_options().device == DeviceKind::cpu)) {
    on_mesh(shape,
            [](const DeviceMesh& mesh) { expect_pytorchs_model<example::Encoder>(mesh, "encoder", "blocks.*", 3); });
  }
}

TEST_P(Examples, TheEncoderDecoderAgreesWithPyTorchOnAnyMesh) {
  std::vector<MeshShape> shapes = example_meshes(launch_options().device == DeviceKind::cpu);
  if (launch_options().device == DeviceKind::cpu) shapes.push_back({{"pp", 4}, {"dp", 2}});
  for (const MeshShape& shape : shapes) {
    on_mesh(shape, [](const DeviceMesh& mesh) {
      expect_pytorchs_model<example::EncoderDecoder>(mesh, "encoder_decoder", "*coder.*");
    });
  }
}

TEST_P(Examples, DpoWithLionAgreesWithPyTorchOnAnyMesh) {
  for (const MeshShape& shape : example_meshes(launch_options().device == DeviceKind::cpu)) {
    on_mesh(shape, [](const DeviceMesh& mesh) {
      LlamaConfig config{.vocab_size = 11,
                         .hidden_size = 12,
                         .intermediate_size = 20,
                         .layers = 2,
                         .heads = 3,
                         .kv_heads = 1,
                         .head_dim = 4};
      config.tie_embeddings = true;
      config.norm_epsilon = 1e-5F;
      Llama policy(config), reference(config);
      reference.freeze();
      for (Llama* model : {&policy, &reference}) parallelize_llama(*model, mesh);
      materialize(reference, mesh);
      load_example(reference, "reference");
      Trainer trainer(policy, mesh, example::Lion{.lr = 1e-3, .weight_decay = 0.1},
                      [&](const Batch& batch) { return example::dpo_loss(policy, reference, batch, 0.5F); });
      expect_pytorchs_steps(trainer, mesh, "dpo");
    });
  }
}

}  // namespace
}  // namespace weft::testing
