#pragma once

#include <cstdlib>
#include <optional>
#include <string>

#include "tests/mesh/exchange.h"
#include "tests/support/emulated_gpus.h"
#include "weft/launch/launch.h"

namespace weft::testing {

inline LaunchOptions on_gpus() { return {.device = DeviceKind::cuda, .timeout = std::chrono::seconds(20)}; }

/// Runs `body` with an emulated GPU for each rank.
inline void over_nccl(const MeshShape& shape, const std::function<void(DeviceMesh)>& body) {
  const EmulatedGpus gpus(rank_count(shape));
  launch(shape, on_gpus(), body);
}

/// Gives an environment variable a value, or none, until it is destroyed.
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const char* value) : name_(name) {
    if (const char* old = std::getenv(name)) old_ = old;
    set(value);
  }
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable() { set(old_ ? old_->c_str() : nullptr); }

 private:
  void set(const char* value) const { value ? setenv(name_, value, 1) : unsetenv(name_); }

  const char* name_;
  std::optional<std::string> old_;
};

}  // namespace weft::testing
