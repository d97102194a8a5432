#pragma once

#include <string_view>

#include "weft/cli/run/record.h"

// A metrics file is JSON Lines, with a line for each step. A missing file has no lines.

namespace weft::cli {

inline constexpr std::string_view kMetricsLineStart = R"({"step":)";
inline constexpr const char* kWallSecondsKey = "wall_seconds";

std::string metrics_line(const Record& record);
/// Whether the line is of the record's step, and has its values.
bool line_covers(const std::string& line, const Record& record);

/// The whole lines at the start of a file that are of steps up to some step.
struct MetricsPrefix {
  int64_t bytes = 0;
  double wall_seconds = 0;  ///< That of the last of them.
  std::string last_line;
};
MetricsPrefix metrics_through_step(const std::string& path, int64_t step);

/// How many bytes at the start of `path` are the history of the run whose own log is `own_log`. They end with the last
/// line that both have, and any scores after it. Lines hold timings, so two runs never write the same one.
int64_t bytes_of_own_history(const std::string& path, const std::string& own_log);

}  // namespace weft::cli
