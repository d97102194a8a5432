#pragma once

#include "weft/analysis/trace.h"
#include "weft/cli/console.h"
#include "weft/cli/train_options.h"

namespace weft::cli {

/// One rank's part in --trace and --profile. It times a few early steps, past those that record and warm up.
class Profile {
 public:
  /// For a run of the steps in `steps`.
  Profile(const TrainOptions& options, const DeviceMesh& mesh, Range steps, Console& console);

  void before(int64_t step);
  /// Ends the trace, if one is running and this step is its last or the run's, and writes the file. An earlier
  /// trace is kept under a spare name, and a failure to write is only a warning.
  void after(int64_t step, bool run_ends = false);

  /// On rank 0, once the trace has ended; with no line end after the last line.
  const std::string& summary() const { return summary_; }

 private:
  DeviceMesh mesh_;
  const TrainOptions& options_;
  Console& console_;
  Range traced_;
  std::optional<Trace> trace_;
  std::string summary_;
};

}  // namespace weft::cli
