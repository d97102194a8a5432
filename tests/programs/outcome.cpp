#include "tests/programs/outcome.h"

#include <fmt/ranges.h>

#include <bit>
#include <cmath>
#include <fstream>
#include <iomanip>
#include <map>
#include <span>

#include "weft/runtime/error.h"

namespace weft::programs {

using namespace detail;

namespace {

// A gradient that is zero in exact arithmetic, such as that of a bias on attention's keys, is all rounding error. So an
// error is measured against the reading's own norm, plus a share of its group's, plus a floor.
constexpr double kShareOfGroup = 0.05;
constexpr double kFloor = 0.01;

double sum_of_squares(const std::vector<float>& values) {
  double total = 0;
  for (const double value : values) total += value * value;
  return total;
}

double distance(const std::vector<float>& a, const std::vector<float>& b) {
  double total = 0;
  for (size_t i = 0; i < a.size(); ++i) total += std::pow(static_cast<double>(a[i]) - b[i], 2);
  return std::sqrt(total);
}

std::string summary(const std::vector<float>& values) {
  if (values.size() == 1) return fmt::to_string(values[0]);
  return fmt::format("{} ... (norm {:.7})", std::span(values).first(std::min<size_t>(values.size(), 4)),
                     std::sqrt(sum_of_squares(values)));
}

}  // namespace

Difference compare(const Outcome& actual, const Outcome& expected) {
  if (actual.size() != expected.size()) return {INFINITY, "the number of readings differs"};
  std::map<std::string, double> group_squares;
  for (const Reading& reading : expected)
    group_squares[reading.group] += reading.exact ? 0 : sum_of_squares(reading.values);

  Difference worst;
  for (size_t i = 0; i < expected.size(); ++i) {
    const auto& [group, name, values, exact] = expected[i];
    if (actual[i].values == values && std::isfinite(sum_of_squares(values))) continue;
    double error = INFINITY;
    if (!exact && actual[i].values.size() == values.size()) {
      const double size = std::sqrt(sum_of_squares(values)) + kShareOfGroup * std::sqrt(group_squares[group]) + kFloor;
      error = distance(actual[i].values, values) / size;
    }
    if (std::isnan(error)) error = INFINITY;
    if (error <= worst.error) continue;
    worst = {error, fmt::format("{}, {}: {} against {}", group, name, summary(actual[i].values), summary(values))};
  }
  return worst;
}

// Values are written as their bits, since a stream can't read NaN back.
void save(const Outcome& outcome, const std::filesystem::path& path) {
  std::ofstream file(path);
  for (const auto& [group, name, values, exact] : outcome) {
    file << std::quoted(group) << ' ' << std::quoted(name) << ' ' << exact << ' ' << values.size();
    for (const float value : values) file << ' ' << std::bit_cast<uint32_t>(value);
    file << '\n';
  }
  check(file.flush().good(), "can't write {}.", path.string());
}

Outcome load_outcome(const std::filesystem::path& path) {
  std::ifstream file(path);
  Outcome outcome;
  Reading reading;
  for (size_t size = 0; file >> std::quoted(reading.group) >> std::quoted(reading.name) >> reading.exact >> size;) {
    reading.values.clear();
    for (uint32_t bits = 0; reading.values.size() < size && file >> bits;) {
      reading.values.push_back(std::bit_cast<float>(bits));
    }
    outcome.push_back(reading);
  }
  return outcome;
}

}  // namespace weft::programs
