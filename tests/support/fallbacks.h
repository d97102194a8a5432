#pragma once

#include <gmock/gmock.h>

#include <cstdlib>
#include <functional>
#include <sstream>
#include <string>
#include <vector>

#include "tests/support/devices.h"
#include "weft/runtime/scope_exit.h"

namespace weft::testing {

using namespace detail;

/// The lines that `body` prints on standard error about falling back.
inline std::vector<std::string> fallbacks_of(const std::function<void()>& body) {
  std::string text;
  {
    ::testing::internal::CaptureStderr();
    const ScopeExit end([&] { text = ::testing::internal::GetCapturedStderr(); });
    body();
  }
  std::vector<std::string> lines;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) {
    if (line.starts_with("weft: falling back")) lines.push_back(line);
  }
  return lines;
}

/// Matches a line that has each of `phrases`.
template <class... Phrases>
auto says(const Phrases&... phrases) {
  return ::testing::AllOf(::testing::HasSubstr(phrases)...);
}

/// While it lives, a double in tests/cuda_host has a fault: see tests/cuda_host/kernels/faults.h.
class PlantedFault {
 public:
  explicit PlantedFault(const char* fault) { setenv(kVariable, fault, 1); }
  PlantedFault(const PlantedFault&) = delete;
  PlantedFault& operator=(const PlantedFault&) = delete;
  ~PlantedFault() { unsetenv(kVariable); }

 private:
  static constexpr const char* kVariable = "WEFT_HOST_FAULT";
};

}  // namespace weft::testing
