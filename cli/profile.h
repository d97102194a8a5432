#pragma once

#include "weft/analysis/trace.h"
#include "weft/cli/train_options.h"

namespace weft::cli {

/// One rank's part in --trace and --profile. It times a few early steps, past those that record and warm up.
class Profile {
 public:
  /// For a run of the steps in `steps`. A file that can't be written, or holds something else, is refused at once.
  Profile(const TrainOptions& options, const DeviceMesh& mesh, Range steps);

  void before(int64_t step);
  /// Ends the trace, if one is running and this step is its last or the run's, and writes the file.
  void after(int64_t step, bool run_ends = false);

  /// On rank 0, once the trace has ended; with no line end after the last line.
  const std::string& summary() const { return summary_; }

 private:
  DeviceMesh mesh_;
  std::string path_;
  Range traced_;
  std::optional<Trace> trace_;
  std::string summary_;
};

}  // namespace weft::cli
