#pragma once

#include <string_view>

#include "weft/cli/run/record.h"

// A metrics file is JSON Lines, with a line for each step. A missing file has no lines.

namespace weft::cli {

inline constexpr std::string_view kMetricsLineStart = R"({"step":)";
inline constexpr const char* kWallSecondsKey = "wall_seconds";

std::string metrics_line(const Record& record);

/// The whole lines at the start of a file that are of steps up to some step.
struct MetricsPrefix {
  int64_t bytes = 0;
  double wall_seconds = 0;  ///< That of the last of them.
};
MetricsPrefix metrics_through_step(const std::string& path, int64_t step);

/// Whether two files have a line in common. Lines hold timings, so then one run has written to both.
bool share_a_line(const std::string& path, const std::string& other);

}  // namespace weft::cli
