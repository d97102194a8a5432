// Usage: worker MESH TIMEOUT SCENARIO [RANK [COMMAND]]
// RANK is the one that misbehaves.

#include <cstdlib>
#include <map>

#include "tests/support/allocations.h"
#include "weft/weft.h"

namespace {

using namespace weft;

struct Script {
  int culprit = -1;
  std::string command;
};

/// Runs a shell command in the middle of the second layer's work.
struct Saboteur final : InstructionObserver {
  explicit Saboteur(std::string command) : command(std::move(command)) {}

  void begin(const Instruction& instruction) override {
    if (command.empty() || !instruction.context.scope.starts_with("layers.1.mlp")) return;
    check(std::system(std::exchange(command, "").c_str()) == 0, "sabotaged");
  }
  void end(const Instruction& /*instruction*/) noexcept override {}

  std::string command;
};

LlamaConfig small_llama(int64_t layers = 2) {
  return {.vocab_size = 32,
          .hidden_size = 16,
          .intermediate_size = 24,
          .layers = layers,
          .heads = 2,
          .kv_heads = 2,
          .head_dim = 8};
}

/// Prints the losses from rank 0.
void train_model(Llama& model, const DeviceMesh& mesh, const std::string& sabotage = "") {
  const auto loss = [&](const Batch& batch) { return model.loss(batch.tokens, batch.targets); };
  Trainer trainer(model, mesh, AdamW{.lr = 1e-2}, loss);
  const DeviceMesh data = data_mesh(mesh);
  const auto saboteur = std::make_shared<Saboteur>(sabotage);
  for (int step = 1; step <= 4; ++step) {
    if (step == 3) mesh.device().observe(saboteur);
    std::vector<int32_t> ids(17);
    for (int i = 0; i < std::ssize(ids); ++i) ids[i] = (i * (3 + data.rank()) + step) % 32;
    const StepResult result =
        trainer.step(local_batch(data, 2, 8, std::span(ids).first(16), std::span(ids).subspan(1)));
    if (mesh.rank() == 0) fmt::print("loss {} norm {}\n", result.loss, result.grad_norm);
  }
}

void train(const DeviceMesh& mesh, const Script& script) {
  Llama model(small_llama());
  parallelize_llama(model, mesh);
  train_model(model, mesh, mesh.rank() == script.culprit ? script.command : "");
}

void train_another_model(const DeviceMesh& mesh, const Script& script) {
  Llama model(small_llama(mesh.rank() == script.culprit ? 3 : 2));
  parallelize_llama(model, mesh);
  train_model(model, mesh);
}

void train_other_units(const DeviceMesh& mesh, const Script& script) {
  Llama model(small_llama());
  fully_shard(model.layers[mesh.rank() == script.culprit ? 1 : 0], mesh);
  fully_shard(model, mesh);
  train_model(model, mesh);
}

void count_allocations(const DeviceMesh& mesh, const Script& /*script*/) {
  Llama model(small_llama());
  parallelize_llama(model, mesh);
  Trainer trainer(model, mesh, AdamW{}, [&](const Batch& batch) { return model.loss(batch.tokens, batch.targets); });
  const std::vector<int32_t> ids(16, 1);
  const Batch batch = local_batch(data_mesh(mesh), 2, 8, ids, ids);
  for (int step = 0; step < 2; ++step) trainer.step(batch);
  const int64_t before = testing::allocations_so_far();
  for (int step = 0; step < 3; ++step) trainer.step(batch);
  fmt::print("the steps made {} allocations\n", testing::allocations_so_far() - before);
}

void print_sum(const DeviceMesh& mesh, int64_t count, DType dtype) {
  const Tensor x = Tensor::from_values(mesh.device(), {count}, std::vector<float>(count, mesh.rank() + 1), dtype);
  emit_collective(mesh, Collective::Kind::all_reduce, std::array{TensorTransfer{x, x, {count}}});
  fmt::print("rank {} of {} has {}\n", mesh.rank(), mesh.size(), x.values()[0]);
}

void sum(const DeviceMesh& mesh, const Script& script) {
  if (mesh.rank() == script.culprit && std::system(script.command.c_str()) != 0) return;
  print_sum(mesh, 8, DType::f32);
}

void sum_fewer(const DeviceMesh& mesh, const Script& script) {
  print_sum(mesh, mesh.rank() == script.culprit ? 6 : 8, DType::f32);
}

void sum_bf16(const DeviceMesh& mesh, const Script& script) {
  print_sum(mesh, 8, mesh.rank() == script.culprit ? DType::bf16 : DType::f32);
}

}  // namespace

int main(int argc, char** argv) try {
  check(argc >= 4, "usage: worker MESH TIMEOUT SCENARIO [RANK [COMMAND]]");
  const std::map<std::string, void (*)(const DeviceMesh&, const Script&)> scenarios{
      {"train", train},
      {"another-model", train_another_model},
      {"other-units", train_other_units},
      {"allocations", count_allocations},
      {"sum", sum},
      {"sum-thrice", sum},
      {"sum-fewer", sum_fewer},
      {"sum-bf16", sum_bf16}};
  const Script script{argc > 4 ? std::stoi(argv[4]) : -1, argc > 5 ? argv[5] : ""};
  const LaunchOptions options{.device = DeviceKind::cpu,
                              .kernels = {.threads = 1},
                              .timeout = std::chrono::duration<double>(std::stod(argv[2]))};
  for (int launches = std::string_view(argv[3]) == "sum-thrice" ? 3 : 1; launches > 0; --launches) {
    launch(parse_mesh_shape(argv[1]), options, [&](const DeviceMesh& mesh) { scenarios.at(argv[3])(mesh, script); });
  }
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
