#pragma once

#include <cstdlib>
#include <string>

namespace weft::testing {

/// Sets how many GPUs the doubles in tests/cuda_host report, and so whether ranks use NCCL or are fake devices.
/// Real GPUs take no notice.
class EmulatedGpus {
 public:
  explicit EmulatedGpus(int count) { setenv(kVariable, std::to_string(count).c_str(), 1); }
  EmulatedGpus(const EmulatedGpus&) = delete;
  EmulatedGpus& operator=(const EmulatedGpus&) = delete;
  ~EmulatedGpus() { unsetenv(kVariable); }

 private:
  static constexpr const char* kVariable = "WEFT_HOST_GPUS";
};

}  // namespace weft::testing
