#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace weft::cli {

/// The numbers that are logged for one step, by name.
struct Record {
  int64_t step = 0;
  std::vector<std::pair<std::string, double>> values;
  bool skipped = false;
};

}  // namespace weft::cli
