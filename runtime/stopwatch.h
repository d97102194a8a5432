#pragma once

#include <vector>

namespace weft::detail {

/// Tells when a device's compute stream reached certain places. While one lives, the device's observers see every
/// instruction, also those of a replayed graph.
class Stopwatch {
 public:
  virtual ~Stopwatch() = default;

  /// Marks the end of the work queued so far.
  virtual void mark() = 0;
  /// Waits for the device, and returns the seconds from the first mark to each.
  virtual std::vector<double> read() = 0;
};

}  // namespace weft::detail
