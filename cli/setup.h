#pragma once

#include "weft/cli/options/data_names.h"
#include "weft/cli/train_options.h"
#include "weft/cli/tuning.h"
#include "weft/models/hugging_face.h"
#include "weft/train/data/token_loader.h"
#include "weft/train/trainer.h"

namespace weft::cli {

/// A path as one word of a shell command, never taken for an option.
std::string shell_word(std::string path);

/// One set of --data or --validation, opened.
struct DataSet : FileSet {
  TokenStream tokens;
  std::string fingerprint;
  double share = 1;  ///< Of the samples, from 0 to 1.
};

/// What follows from where a run starts: the step that it ends at, and its rates on the way.
struct Course {
  int64_t steps = 0;
  LearningRateSchedule schedule;
};

/// A run as its options describe it, with its files opened and checked and its defaults filled in. It is made before
/// any rank starts, and shared by the ranks of a process.
struct RunSetup {
  explicit RunSetup(TrainOptions given);

  std::vector<WeightedStream> mix() const;
  /// Such as "bf16 with int8 products".
  std::string describe_types() const;
  TokenLoaderOptions loader_options() const;
  /// A batch of zeros with the tensors of those that the run trains on.
  Batch blank_batch(const DeviceMesh& data_mesh) const;
  /// Where the loader is, so many batches after `position`.
  int64_t position_after(int64_t position, int64_t batches) const;
  /// For a run that has taken `step` steps, with its loader at `position`.
  Course course_from(int64_t step, int64_t position) const;
  /// The options that are set, and the defaults that shape the result, so that a resume never depends on a default.
  OptionValues resolved_options(const Course& course) const;

  TrainOptions options;
  MeshShape mesh;
  LaunchOptions launch;
  DType dtype;
  ModelSource source;
  std::string weights_fingerprint;  ///< Of the weights that the run began with, or "fresh".
  Tuning tuning;
  double lr = 0;
  std::vector<DataSet> data;
  std::vector<DataSet> validation;
  std::vector<int32_t> document_ends;  ///< The ids that --mask-documents restarts after.
  bool has_positions = false;          ///< Whether the training batches keep documents apart.
  int64_t samples = 0;                 ///< In one pass over the data.
  std::vector<std::string> notices;    ///< For the banner.
};

/// One rank's part of the model, and its trainer.
struct RankTrainer {
  /// Takes the state of a checkpoint where one is given; else the weights of the source, or fresh ones.
  RankTrainer(const RunSetup& setup, const DeviceMesh& mesh, const std::optional<TensorStore>& checkpoint = {});

  /// What a checkpoint holds.
  StateDict state() const;

  const std::unique_ptr<LanguageModel> built;
  LanguageModel& model;
  Trainer trainer;
  bool saves_frozen = true;  ///< Otherwise the base model's files have the frozen weights.
};

}  // namespace weft::cli
