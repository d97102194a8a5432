#pragma once

#include <chrono>
#include <cstdio>
#include <memory>
#include <optional>
#include <string>

#include "weft/train/trainer.h"

namespace weft::cli {

/// The mean loss over held-out tokens.
struct Validation {
  double loss = 0;
  int64_t tokens = 0;
};

struct StepReport {
  int64_t step = 0;
  StepResult result;
  double lr = 0;
  double seconds = 0;
  size_t peak_bytes = 0;

  double tokens_per_second() const { return static_cast<double>(result.count) / seconds; }
};

/// A file of JSON Lines, with a line for each step.
class MetricsFile {
 public:
  /// Keeps the lines of the first `steps_done` steps, and drops any others. A file of anything else is refused.
  MetricsFile(std::string path, int64_t steps_done);

  /// Either of `training` and `validation` may be absent.
  void write(int64_t step, const StepReport* training, const std::optional<Validation>& validation);

 private:
  struct Close {
    void operator()(std::FILE* file) const { std::fclose(file); }
  };

  std::string path_;
  std::unique_ptr<std::FILE, Close> file_;
};

/// Standard output. On a terminal, one line is redrawn as steps pass; elsewhere, a plain line goes out each second.
class Console {
 public:
  explicit Console(int64_t last_step);
  Console(const Console&) = delete;
  Console& operator=(const Console&) = delete;
  ~Console() { end_live_line(); }

  bool on_terminal() const { return on_terminal_; }
  /// A line that stays.
  void say(std::string_view line);
  void show(const StepReport& report);
  void show(int64_t step, const Validation& validation);

 private:
  void end_live_line();

  int64_t last_step_;
  bool on_terminal_;
  bool line_is_live_ = false;
  int64_t steps_seen_ = 0;
  double mean_seconds_ = 0;
  std::chrono::steady_clock::time_point next_line_;
};

}  // namespace weft::cli
