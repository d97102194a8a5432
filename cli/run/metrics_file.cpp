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
  }
  return prefix;
}

bool share_a_line(const std::string& path, const std::string& other) {
  const std::hash<std::string> hash;
  std::unordered_set<size_t> lines;
  std::ifstream first(path), second(other);
  for (std::string line; std::getline(first, line);) lines.insert(hash(line));
  for (std::string line; std::getline(second, line);) {
    if (lines.contains(hash(line))) return true;
  }
  return false;
}

}  // namespace weft::cli
