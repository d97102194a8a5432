#pragma once

#include "weft/cli/train_options.h"
#include "weft/models/hugging_face.h"
#include "weft/models/llama.h"
#include "weft/train/data/token_loader.h"
#include "weft/train/trainer.h"

namespace weft::cli {

/// A path as one word of a shell command, never taken for an option.
std::string shell_word(std::string path);

/// A run as its options describe it, with its files opened and checked and its defaults filled in. It is made before
/// any rank starts, and shared by the ranks of a process.
struct RunSetup {
  explicit RunSetup(TrainOptions given);

  TokenLoaderOptions loader_options() const { return {options.batch, options.seq, !options.no_shuffle, options.seed}; }

  TrainOptions options;
  MeshShape mesh;
  LaunchOptions launch;
  DType dtype;
  LlamaSource source;
  std::optional<TokenStream> data;
  std::optional<TokenStream> validation;
  std::string data_fingerprint;
  std::string validation_fingerprint;
  int64_t steps = 0;
  LearningRateSchedule schedule;
};

/// One rank's part of the model, and its trainer.
struct RankTrainer {
  /// Takes the state of a checkpoint where one is given; else the weights of the source, or fresh ones.
  RankTrainer(const RunSetup& setup, const DeviceMesh& mesh, const std::optional<TensorStore>& checkpoint = {});

  /// What a checkpoint holds.
  StateDict state() const;

  Llama model;
  Trainer trainer;
};

}  // namespace weft::cli
