#pragma once

#include "weft/cli/setup.h"
#include "weft/train/checkpoint/checkpoint.h"

// What `weft train` records in its checkpoints, and how a run goes on from one.

namespace weft::cli {

/// How far a run has come.
struct Progress {
  int64_t step = 0;
  int64_t position = 0;        ///< As TokenLoader counts it.
  std::vector<int64_t> taken;  ///< The samples that each data set has given.
  int64_t tokens = 0;          ///< The targets that it has trained on.
  std::string health;          ///< As Health saves it.
  bool owes_score = false;     ///< The validation of this step was interrupted.
};

/// What makes the run the one it is, and its settings. It names no file, so it is the same on every host.
StringMap run_attributes(const RunSetup& setup, const Course& course);
/// The attributes of a checkpoint: those, the run's options and its progress.
StringMap checkpoint_attributes(const RunSetup& setup, const Course& course, const Progress& progress);

/// Where a run goes on from its own checkpoint. Throws unless that is of this model, data and order of samples.
Progress resumed_progress(const Checkpoint& checkpoint, const RunSetup& setup);
/// Where a new run starts from another's checkpoint, which must be of the same model. A data set that both have goes on
/// where it was, unless the order of the samples has changed.
Progress branched_progress(const Checkpoint& checkpoint, const RunSetup& setup);

/// A sentence for each setting that differs from the checkpoint's.
std::vector<std::string> changes_since(const Checkpoint& checkpoint, const RunSetup& setup, const Course& course);

}  // namespace weft::cli
