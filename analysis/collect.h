#pragma once

#include <functional>
#include <string>

#include "weft/mesh/device_mesh.h"

namespace weft {

/// Every rank calls this. Rank 0 alone gets their `bytes`, one rank's at a time and in order.
void collect_on_first(const DeviceMesh& mesh, const std::string& bytes,
                      const std::function<void(const std::string&)>& take);

}  // namespace weft
