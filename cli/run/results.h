#pragma once

#include "weft/cli/run/exports.h"
#include "weft/cli/run/logs.h"
#include "weft/cli/run/saver.h"

namespace weft::cli {

/// All that a run writes besides its checkpoints, held by rank 0 from before the first step. Making it changes no file,
/// so a run that is refused leaves everything as it was.
class Results {
 public:
  /// `resumed` is the checkpoint in --out that the run goes on from, and `step` is where it starts.
  Results(const RunSetup& setup, const Course& course, const std::optional<Checkpoint>& resumed, int64_t step,
          const Saver& saver, Console& console);

  Logs& logs() { return *logs_; }
  const Logs& logs() const { return *logs_; }
  /// Whether there is an export to make at the end.
  bool exports() const { return exports_; }
  /// Records the run's options in its folder.
  void write_run_file(const std::string& folder) const;
  ExportContents export_contents(int64_t step) const;

 private:
  const RunSetup& setup_;
  const Course& course_;
  std::string id_;
  StringMap files_;  ///< What goes with the exported weights.
  bool exports_ = false;
  Outputs outputs_;
  std::optional<Logs> logs_;
};

}  // namespace weft::cli
