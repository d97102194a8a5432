#pragma once

#include <chrono>
#include <string_view>

#include "weft/cli/outlet.h"
#include "weft/train/trainer.h"

namespace weft::cli {

struct StepReport {
  int64_t step = 0;
  int64_t last_step = 0;
  StepResult result;
  double seconds = 0;
  size_t peak_bytes = 0;
  int64_t tokens = 0;  ///< Those that are not padding, with a label or without.
};

/// Whether a person is watching standard output. mpirun and `srun --unbuffered` give a program a pseudo-terminal even
/// when its output goes to a file, but they don't make that its controlling terminal.
bool output_is_terminal();

/// What a run tells its user. On a terminal, one line is redrawn as steps pass; elsewhere, a plain line goes out each
/// second. Nothing here fails or holds up training, even when nobody reads the output any more.
class Console {
 public:
  /// Every rank has one, and only one of them `speaks`.
  explicit Console(bool speaks);
  Console(const Console&) = delete;
  Console& operator=(const Console&) = delete;
  ~Console();

  bool on_terminal() const { return on_terminal_; }
  /// A line that stays.
  void say(std::string_view line);
  /// A line on standard error.
  void warn(std::string_view line);
  void show(const StepReport& report);

 private:
  void end_live_line();

  Outlet out_{"standard output"}, err_{"standard error"};
  bool speaks_;
  bool on_terminal_;
  bool line_is_live_ = false;
  int64_t steps_seen_ = 0;
  double mean_seconds_ = 0;
  std::chrono::steady_clock::time_point next_line_;
};

}  // namespace weft::cli
