#include "tests/parallel/llama_run.h"

#include <mutex>

#include "weft/runtime/error.h"

namespace weft::testing {
namespace {

Llama& planned(Llama& model, const LlamaRun& run, const DeviceMesh& mesh) {
  for (const auto& [name, parameter] : model.named_parameters()) {
    if (path_matches(run.frozen, name)) parameter.freeze();
  }
  parallelize_llama(model, mesh, run.plan);
  return model;
}

}  // namespace

LlamaConfig small_llama() {
  return {.vocab_size = 19,
          .hidden_size = 12,
          .intermediate_size = 14,
          .layers = 3,
          .heads = 4,
          .kv_heads = 2,
          .head_dim = 4,
          .init_deviation = 0.3F};
}

LlamaRank::LlamaRank(const LlamaRun& run, const DeviceMesh& mesh)
    : run(run),
      mesh(mesh),
      model(run.config),
      trainer(
          planned(model, run, mesh), mesh, Sgd{.lr = 0.1, .momentum = 0.5},
          [this](const Batch& batch) { return model.loss(batch.tokens, batch.targets); }, run.options) {}

Batch LlamaRank::batch(int step) const {
  Draws draws(step);
  const DeviceMesh data = data_mesh(mesh);
  const auto draw = [&](int lowest) {
    std::vector<int32_t> ids(run.batch * run.seq);
    for (int32_t& id : ids) id = draws.between(lowest, static_cast<int>(run.config.vocab_size) - 1);
    return distribute_tensor(Tensor::from_values(mesh.device(), {run.batch, run.seq}, ids), data,
                             std::vector<Placement>(data.ndim(), kBySample));
  };
  return {draw(0), draw(-2)};
}

Outcome train(const LlamaRun& run, const MeshShape& shape, const LaunchOptions& options) {
  std::mutex mutex;
  std::vector<Outcome> outcomes;
  launch(shape, options, [&](const DeviceMesh& mesh) {
    LlamaRank rank(run, mesh);
    Outcome outcome;
    for (int step = 0; step < run.steps; ++step) {
      const StepResult result = rank.trainer.step(rank.batch(step));
      outcome.losses.push_back(static_cast<float>(result.loss));
      outcome.grad_norms.push_back(static_cast<float>(result.grad_norm));
    }
    outcome.losses.push_back(static_cast<float>(rank.trainer.evaluate(rank.batch(run.steps)).loss));
    for (const auto& [name, tensor] : rank.trainer.state_dict()) outcome.state[name] = whole(tensor);
    const std::lock_guard lock(mutex);
    outcomes.push_back(std::move(outcome));
  });
  for (const Outcome& outcome : outcomes) EXPECT_TRUE(outcome == outcomes[0]) << "ranks differ";
  return outcomes[0];
}

void expect_same_as_one_device(const Outcome& outcome, LlamaRun run) {
  run.plan = {};
  run.options.micro_batch = 0;
  const Outcome expected = train(run, {{"one", 1}});
  EXPECT_TRUE(close_to(outcome.losses, expected.losses, 2e-5));
  EXPECT_TRUE(close_to(outcome.grad_norms, expected.grad_norms, 2e-4));
  ASSERT_EQ(outcome.state.size(), expected.state.size());
  // The floor is for gradients that are zero but for rounding, such as those of Q and K over a single position.
  for (const auto& [name, values] : expected.state)
    EXPECT_TRUE(close_to(outcome.state.at(name), values, 2e-4, 1e-2)) << name;
}

std::string collectives(LlamaRank& rank) {
  Program program = rank.trainer.segments(rank.batch(0))[0].executable->program();
  std::erase_if(program, [](const Instruction& instruction) { return !instruction.asynchronous(); });
  return to_string(program);
}

}  // namespace weft::testing
