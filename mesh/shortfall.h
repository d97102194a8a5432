#pragma once

#include <optional>
#include <string>

#include "weft/mesh/device_mesh.h"

namespace weft {

/// A GPU or a host that has less memory free than its ranks are about to allocate.
struct Shortfall {
  DeviceKind device = DeviceKind::cpu;
  int first_rank = 0;
  int ranks = 0;  ///< That draw on it.
  size_t needed = 0;
  size_t free = 0;
};

/// Every rank of the whole mesh calls this with the `bytes` that it is about to allocate, and all get the same answer:
/// where the most is missing, if any is.
std::optional<Shortfall> find_shortfall(const DeviceMesh& mesh, size_t bytes);

/// "out of memory: `what` needs 9.00 GiB on the GPU of rank 3, and 7.50 GiB is free."
std::string describe(const Shortfall& shortfall, std::string_view what);

}  // namespace weft
