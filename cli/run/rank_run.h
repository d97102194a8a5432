#pragma once

#include "weft/cli/run/assessment.h"
#include "weft/cli/run/interruptions.h"
#include "weft/cli/run/progress.h"
#include "weft/cli/run/results.h"

namespace weft::cli {

/// One rank's part in `weft train`. The ranks take every decision together, so whatever ends the run, they can all
/// still save.
class RankRun {
 public:
  /// Checks all that can be checked, claims the outputs and builds the model.
  RankRun(const RunSetup& setup, const DeviceMesh& mesh);

  /// Trains, saves and exports, and throws once it has kept what it could. If a signal stopped the run, it returns the
  /// message that says so.
  std::optional<std::string> run();

 private:
  /// Sets the progress, the loader and the course from the checkpoint to start from, if there is one.
  std::optional<Checkpoint> find_start(const std::optional<Checkpoint>& resumed);

  void train_to_the_end();
  /// Nothing if the run is interrupted first.
  std::optional<StepReport> train_step();
  Record record_of(const StepReport& report) const;
  /// Scores the weights that the run starts with.
  void score_the_start();

  /// Judges the weights, once for each step, and warns if they have become worse.
  Standing standing();
  bool ensure_folder();
  void save();

  /// Saves and exports as far as it can, and returns all that has gone wrong with the run.
  std::vector<std::string> keep_the_weights();
  /// Each returns what went wrong, or an empty string.
  std::string describe_bad_gradients() const;
  std::string describe_blow_up();
  std::string save_at_the_end();
  std::string export_weights();

  const RunSetup& setup_;
  const TrainOptions& options_;
  DeviceMesh mesh_;
  std::chrono::steady_clock::time_point started_ = std::chrono::steady_clock::now();
  Console console_;
  Interruptions interruptions_;
  Saver saver_;

  Progress progress_;
  Course course_;
  Health health_;
  std::optional<TokenLoader> loader_;
  std::optional<Results> results_;  ///< Only on rank 0.
  std::optional<RankTrainer> rank_;
  bool exports_ = false;

  const Batch* batch_ = nullptr;  ///< The last that was read.
  int64_t judged_step_ = 0;
  Assessment assessment_;  ///< On the weights of that step.
};

}  // namespace weft::cli
