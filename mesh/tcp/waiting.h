#pragma once

#include <algorithm>
#include <chrono>
#include <thread>

#include "weft/mesh/communicator.h"

namespace weft::detail::process {

using Seconds = std::chrono::duration<double>;

inline Deadline now() { return std::chrono::steady_clock::now(); }

/// What is left until `deadline`, as a timeout for poll(2): never negative, and at most a day.
inline int milliseconds_until(Deadline deadline) {
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - now());
  return static_cast<int>(std::clamp<int64_t>(left.count(), 0, 86'400'000));
}

/// Calls `attempt`, less and less often, until its result is true or the deadline has passed. Returns the last result.
template <class Attempt>
auto retry_until(Deadline deadline, const Attempt& attempt) {
  for (Seconds pause(0.001);; pause = std::min(pause * 1.5, Seconds(0.05))) {
    auto result = attempt();
    if (result || now() >= deadline) return result;
    std::this_thread::sleep_for(pause);
  }
}

}  // namespace weft::detail::process
