#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace weft::programs {

/// One number or tensor that a run gave.
struct Reading {
  std::string group;  ///< Such as "step 2", or "change" for what the whole run did to the weights.
  std::string name;
  std::vector<float> values;
  bool exact = false;  ///< For counts.
};

/// Everything that one rank saw of one run. All runs of a program make the same readings in the same order.
using Outcome = std::vector<Reading>;

/// The worst of the readings.
struct Difference {
  double error = 0;  ///< Relative, and infinite where a count differs or a value is not finite.
  std::string description;
};

Difference compare(const Outcome& actual, const Outcome& expected);

/// How a process hands its outcome to the test.
void save(const Outcome& outcome, const std::filesystem::path& path);
Outcome load_outcome(const std::filesystem::path& path);

}  // namespace weft::programs
