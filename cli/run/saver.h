#pragma once

#include <chrono>

#include "weft/cli/console.h"
#include "weft/cli/setup.h"
#include "weft/train/checkpoint/checkpointer.h"

namespace weft::cli {

/// When and where a run saves. Every rank has one, and calls its functions in the same order unless they are const. A
/// save that fails leaves the run going, since its weights are then nowhere else.
class Saver {
 public:
  /// Takes --out, if it is given.
  Saver(const RunSetup& setup, const DeviceMesh& mesh, Console& console);

  /// Empty until the run has one.
  const std::string& folder() const { return folder_; }
  /// The checkpoint to resume from, if the folder has any.
  std::optional<Checkpoint> latest();
  /// How much more of the disk the checkpoints will take at once, in a run over `steps`.
  int64_t bytes_needed(Range steps) const;
  /// Makes a folder for a run that has no --out. Returns whether that worked.
  bool make_own_folder();

  void restart_clock() { last_save_ = std::chrono::steady_clock::now(); }
  /// Whether this rank knows of a reason to call `is_due` with the alarm: the time has come, or a save has failed.
  bool wants_alarm() const;
  /// Whether to save this step. `alarm` is whether any rank wanted it.
  bool is_due(int64_t step, bool alarm);

  /// Returns once the state is copied; it is written in the background.
  void save(int64_t step, const StateDict& state, StringMap attributes, Standing standing);
  /// Waits for the last save.
  void finish();
  /// Why the last save that has ended failed; empty if it didn't.
  const std::string& failure() const { return failure_; }
  /// Warns of that failure, for a run that goes on.
  void report_failure();

  /// The step of the newest checkpoint that is known to be committed.
  std::optional<int64_t> saved_step() const { return saved_step_; }

 private:
  void open(const std::string& folder);
  bool is_time() const;

  const RunSetup& setup_;
  DeviceMesh mesh_;
  Console& console_;
  std::string folder_;
  std::optional<Checkpointer> checkpoints_;
  std::chrono::steady_clock::time_point last_save_ = std::chrono::steady_clock::now();
  std::optional<int64_t> saved_step_, step_in_flight_;
  std::string failure_;
  bool has_warned_ = false;
};

/// The newest checkpoint in `folder` whose weights were good, as a path; empty if there is none.
std::string last_good_checkpoint(const std::string& folder);

}  // namespace weft::cli
