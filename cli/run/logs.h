#pragma once

#include <functional>
#include <list>

#include "weft/cli/console.h"
#include "weft/cli/outlet.h"
#include "weft/cli/run/outputs.h"
#include "weft/cli/run/record.h"
#include "weft/cli/train_options.h"

namespace weft::cli {

using namespace detail;

/// The logs of a run, on rank 0: the metrics in its folder, --metrics and --tensorboard. No file changes before there
/// is something to write, and a log that fails or stalls costs a warning and never the run.
class Logs {
 public:
  /// Claims the files, for the run with this `id` that goes on after `step`.
  Logs(const TrainOptions& options, const std::string& id, int64_t step, Outputs& outputs, Console& console);

  /// The time that the run's earlier sittings took to reach that step.
  double earlier_seconds() const { return earlier_seconds_; }
  /// Whether anything that was written has been lost.
  bool has_failed() const { return has_failed_; }

  void write(const Record& record);
  /// Writes the score of the step that the run resumes from, to the logs that lack it.
  void write_missing(const Record& score);
  /// Gives the readers of pipes a last chance to take what they haven't yet.
  void finish();
  /// For a run that has just made a folder for itself. Its log there starts with the lines so far.
  void add_folder(const std::string& folder);

 private:
  struct Log {
    std::string path;
    std::function<std::string(const Record&)> encode;
    /// Makes way for this sitting, and returns what must be written before its first record.
    std::function<std::string()> prepare;
    std::string last_line;  ///< Of the metrics that this sitting goes on from.
    std::optional<OpenFile> file;
    std::optional<Outlet> outlet;  ///< For a pipe or a device.
    bool has_warned = false;
  };

  void add_metrics(const std::string& path, const std::string& own_log);
  void append(Log& log, const std::string& bytes);
  /// Turns a failure of `work` into a warning, once for each log.
  void attempt(Log& log, const std::function<void()>& work);

  const TrainOptions& options_;
  int64_t first_step_;
  Console& console_;
  double earlier_seconds_ = 0;
  bool has_failed_ = false;
  std::list<Log> logs_;
  std::optional<std::string> backlog_;  ///< The lines for a folder that the run may yet make.
};

}  // namespace weft::cli
