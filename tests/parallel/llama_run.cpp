#include "tests/parallel/llama_run.h"

#include <cstdlib>
#include <mutex>

#include "weft/mesh/axis_roles.h"
#include "weft/nn/lora.h"
#include "weft/nn/parameter_state.h"
#include "weft/runtime/error.h"

namespace weft::testing {
namespace {

std::unique_ptr<SparseLlama> sparse_model(const LlamaRun& run) {
  if (!run.sparse) return nullptr;
  SparseLlamaConfig config = *run.sparse;
  config.decoder = run.config;
  return std::make_unique<SparseLlama>(config);
}

LanguageModel& trained_model(LlamaRank& rank) {
  return rank.sparse ? static_cast<LanguageModel&>(*rank.sparse) : rank.model;
}

LanguageModel& planned(LanguageModel& model, const LlamaRun& run, const DeviceMesh& mesh) {
  if (!run.adapted.empty()) add_lora(model, run.adapted, {.rank = 3, .alpha = 5});
  for (const auto& [name, parameter] : model.named_parameters()) {
    if (name.ends_with(Linear::kLoraB)) parameter.state().init.deviation = run.config.init_deviation;
    if (path_matches(run.frozen, name)) parameter.freeze();
  }
  parallelize_model(model, mesh, run.plan);
  return model;
}

TrainerOptions poisoned(TrainerOptions options) {
  options.poison_memory = true;
  return options;
}

MeshShape draw_mesh(Draws& draws, int most_ranks) {
  MeshShape shape;
  std::vector axes{"tp", "dp", "pp", "replicate"};
  // The first axes take most of the ranks.
  axes.insert(axes.begin() + draws.between(0, 2), "cp");
  if (draws.one_in(2)) axes.insert(axes.begin() + draws.between(0, 1), "ep");
  for (const char* axis : axes) {
    if (draws.one_in(3) && !shape.empty()) continue;
    const int size = draws.between(1, std::min(most_ranks, 4));
    shape.insert(shape.begin() + draws.between(0, static_cast<int>(shape.size())), {axis, size});
    most_ranks /= size;
  }
  return shape;
}

SparseLlamaConfig draw_sparse(Draws& draws, int64_t layers) {
  SparseLlamaConfig config{.experts = draws.between(1, 7), .expert_width = draws.between(1, 9)};
  config.top_k = draws.between(1, std::min(static_cast<int>(config.experts), 3));
  config.normalize = draws.one_in(2);
  config.balance_weight = draws.one_in(2) ? 0.5F : 0;
  if (layers > 1 && draws.one_in(2)) config.dense_layers = {draws.between(0, static_cast<int>(layers) - 1)};
  return config;
}

LlamaRun draw_run(Draws& draws, const MeshShape& mesh) {
  const auto stages = std::ranges::find(mesh, "pp", &MeshAxis::name);
  LlamaRun run{.batch = draws.between(1, 7), .seq = draws.between(1, 7), .steps = draws.between(1, 2)};
  LlamaConfig& config = run.config;
  config.vocab_size = draws.between(2, 23);
  config.hidden_size = draws.between(5, 13);
  config.intermediate_size = draws.between(1, 17);
  config.layers = (stages == mesh.end() ? 1 : stages->size) + draws.between(0, 1);
  config.kv_heads = draws.between(1, 4);
  config.heads = config.kv_heads * draws.between(1, 3);
  config.head_dim = 2 * draws.between(2, 4);
  for (bool* flag :
       {&config.tie_embeddings, &config.qkv_bias, &config.output_bias, &config.mlp_bias, &config.qk_norm}) {
    *flag = draws.one_in(2);
  }
  if (draws.one_in(4)) config.windows.assign(config.layers, draws.between(1, 4));
  if (draws.one_in(4)) config.padding_token = 1;
  const char* frozen[] = {"embed_tokens.*", "layers.0.**", "**.k_proj.*", "**.*norm.weight"};
  if (draws.one_in(3)) run.frozen = frozen[draws.between(0, 3)];
  run.plan = {.recompute = static_cast<Recompute>(draws.between(0, 2)),
              .reshard_after_forward = !draws.one_in(3),
              .schedule = static_cast<PipelineSchedule>(draws.between(0, 1))};
  run.options.micro_batch = draws.between(0, 3);
  run.options.reduce_every_micro_batch = draws.one_in(2);
  run.options.async_tp = draws.one_in(2) ? AsyncTp::always : AsyncTp::never;
  if (draws.one_in(2)) run.options.fuse = draws.one_in(2);
  if (detail::size_of_axis(mesh, "ep") > 1 || draws.one_in(5)) run.sparse = draw_sparse(draws, config.layers);
  const std::vector<std::string> adapted[] = {{"**"}, {"layers.**"}, {"**.[qv]_proj", "**.up_proj"}};
  if (draws.one_in(4)) run.adapted = adapted[draws.between(0, run.sparse ? 1 : 2)];
  if (!run.adapted.empty() && config.layers == 1) run.frozen = "none";
  run.documents = draws.one_in(3);
  return run;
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
      sparse(sparse_model(run)),
      trainer(
          planned(trained_model(*this), run, mesh), mesh, Sgd{.lr = 0.1, .momentum = 0.5},
          [this](const Batch& batch) { return trained_model(*this).loss(batch); }, poisoned(run.options)) {}

Batch LlamaRank::batch(int step) const {
  Draws draws(step);
  const DeviceMesh data = data_mesh(mesh);
  const auto spread_ids = [&](const std::vector<int32_t>& ids) {
    return distribute_tensor(Tensor::from_values(mesh.device(), {run.batch, run.seq}, ids), data,
                             std::vector<Placement>(data.ndim(), kBySample));
  };
  std::vector<int32_t> ids(run.batch * run.seq);
  const auto draw = [&](int lowest) {
    for (int32_t& id : ids) id = draws.between(lowest, static_cast<int>(run.config.vocab_size) - 1);
    return spread_ids(ids);
  };
  Batch batch{draw(0), draw(-2)};
  if (!run.documents) return batch;
  for (int64_t i = 0; i < std::ssize(ids); ++i) ids[i] = i % run.seq == 0 || draws.one_in(5) ? 0 : ids[i - 1] + 1;
  batch.set("positions", spread_ids(ids));
  return batch;
}

void for_each_draw(bool on_cpu, const std::function<void(const MeshShape&, const LlamaRun&)>& test) {
  const char* asked = std::getenv("WEFT_TEST_DRAWS");
  const int cpu_count = asked ? std::stoi(asked) : 24;
  const int count = on_cpu ? cpu_count : std::max(cpu_count / 8, 3);
  for (int seed = 0; seed < count && !::testing::Test::HasFailure(); ++seed) {
    Draws draws(seed);
    const MeshShape mesh = draw_mesh(draws, on_cpu ? 12 : 4);
    SCOPED_TRACE(fmt::format("seed {} on {}", seed, to_string(mesh)));
    test(mesh, draw_run(draws, mesh));
  }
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
