#include "weft/cli/run/metrics_file.h"

#include <fmt/format.h>

#include <cmath>
#include <cstdlib>
#include <fstream>
#include <unordered_set>

namespace weft::cli {

std::string metrics_line(const Record& record) {
  std::string line = fmt::format("{} {}", kMetricsLineStart, record.step);
  for (const auto& [key, value] : record.values) {
    // JSON has no infinity or NaN.
    line += std::isfinite(value) ? fmt::format(R"(, "{}": {})", key, value) : fmt::format(R"(, "{}": null)", key);
  }
  return line + (record.skipped ? ", \"skipped\": true}\n" : "}\n");
}

bool line_covers(const std::string& line, const Record& record) {
  const std::string whole = metrics_line(record);
  const size_t comma = whole.find(',');
  return line.starts_with(whole.substr(0, comma + 1)) &&
         line.find(whole.substr(comma, whole.rfind('}') - comma)) != std::string::npos;
}

MetricsPrefix metrics_through_step(const std::string& path, int64_t step) {
  const std::string wall_key = fmt::format("\"{}\":", kWallSecondsKey);
  MetricsPrefix prefix;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line) && !file.eof(); prefix.bytes += std::ssize(line) + 1) {
    if (!line.starts_with(kMetricsLineStart) || std::strtoll(&line[kMetricsLineStart.size()], nullptr, 10) > step)
      break;
    if (const size_t key = line.find(wall_key); key != std::string::npos) {
      prefix.wall_seconds = std::strtod(&line[key + wall_key.size()], nullptr);
    }
    prefix.last_line = line;
  }
  return prefix;
}

int64_t bytes_of_own_history(const std::string& path, const std::string& own_log) {
  const std::hash<std::string> hash;
  std::unordered_set<size_t> own_lines;
  std::ifstream own(own_log), file(path);
  for (std::string line; std::getline(own, line);) own_lines.insert(hash(line));
  int64_t history = 0, end = 0;
  for (std::string line; std::getline(file, line);) {
    const bool follows_history = history > 0 && history == end;
    const bool is_a_step = !file.eof() && line.find(R"("loss":)") != std::string::npos;
    end += std::ssize(line) + (file.eof() ? 0 : 1);
    if (own_lines.contains(hash(line)) || (follows_history && !is_a_step)) history = end;
  }
  return history;
}

}  // namespace weft::cli
