#pragma once

#include <map>
#include <string>

#include "tests/support/values.h"
#include "weft/launch/launch.h"
#include "weft/models/llama_plan.h"
#include "weft/models/sparse_llama.h"
#include "weft/train/trainer.h"

namespace weft::testing {

/// A Llama small enough for emulated GPUs, with weights large enough that a slip moves every gradient.
LlamaConfig small_llama();

struct LlamaRun {
  LlamaConfig config = small_llama();
  LlamaPlanOptions plan;
  TrainerOptions options;       ///< Dead memory is poisoned whatever these say.
  std::string frozen = "none";  ///< A pattern of parameters.
  int64_t batch = 4;
  int64_t seq = 6;
  int steps = 1;
  bool documents = false;                   ///< Whether each row is cut into documents at random.
  std::vector<std::string> adapted;         ///< Patterns of layers that get adapters, with a B that isn't zero.
  std::optional<SparseLlamaConfig> sparse;  ///< Gives the model experts. Its decoder is taken from `config`.
};

/// One rank's model and trainer. They use SGD with momentum, whose state after one step is the gradient.
struct LlamaRank {
  LlamaRank(const LlamaRun& run, const DeviceMesh& mesh);

  /// The same on every mesh, with some targets ignored.
  Batch batch(int step) const;

  LlamaRun run;
  DeviceMesh mesh;
  Llama model;
  std::unique_ptr<SparseLlama> sparse;  ///< If the run has experts, this is trained, and `model` is not.
  Trainer trainer;
};

/// Calls `test` with random meshes, models and options; emulated GPUs get fewer and smaller ones.
/// For a longer search: WEFT_TEST_DRAWS=1000 bin/parallel_test --gtest_filter='AnyMesh.Random*/cpu'
void for_each_draw(bool on_cpu, const std::function<void(const MeshShape&, const LlamaRun&)>& test);

struct Outcome {
  Floats losses, grad_norms;
  std::map<std::string, Floats> state;
  bool operator==(const Outcome&) const = default;
};

/// Trains and then evaluates, and checks that all ranks end up with the same view.
Outcome train(const LlamaRun& run, const MeshShape& shape, const LaunchOptions& options = {.device = DeviceKind::cpu});

/// Compares every gradient and weight, with a tolerance for f32.
void expect_same_as_one_device(const Outcome& outcome, LlamaRun run);

/// The collectives of a step's first program, a line each.
std::string collectives(LlamaRank& rank);

}  // namespace weft::testing
