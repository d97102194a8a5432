#pragma once

// A small model that isn't ours, and one step of it on any mesh.

#include <gtest/gtest.h>

#include "weft/weft.h"

namespace weft::testing {

inline const LaunchOptions kOnCpu{.device = DeviceKind::cpu};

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

inline Batch counting_batch(const DeviceMesh& data, int64_t samples, int64_t seq) {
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

inline Stepped step_on(const MeshShape& shape, const Job& job, const LaunchOptions& options = kOnCpu) {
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

inline Stepped expect_one_devices_step(const MeshShape& shape, const Job& job, const LaunchOptions& options = kOnCpu) {
  MeshShape alone = shape;
  for (MeshAxis& axis : alone) axis.size = 1;
  const StepResult expected = step_on(alone, {job.loss, Job{}.plan, {}, job.data_axes, job.samples, job.seq}).result;
  Stepped stepped = step_on(shape, job, options);
  EXPECT_NEAR(stepped.result.loss, expected.loss, 2e-5 * std::abs(expected.loss));
  EXPECT_NEAR(stepped.result.grad_norm, expected.grad_norm, 2e-4 * expected.grad_norm);
  EXPECT_EQ(stepped.result.count, expected.count);
  return stepped;
}

inline Loss plain_loss(const Small& model, const Batch& batch) {
  return linear_cross_entropy(model(batch.tokens), model.head, batch.targets);
}

}  // namespace weft::testing
