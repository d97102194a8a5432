#pragma once

#include <vector>

#include "weft/mesh/device_mesh.h"
#include "weft/runtime/program.h"

namespace weft::detail {

/// Has the back end check and choose the kernels for `programs`, which need no memory yet, and makes the ranks agree:
/// a kernel that fails on one rank is used on none, and ranks that make the same call run the same kernel. Every rank
/// of `mesh` calls it, with its own programs, before they are run or captured.
void choose_kernels(const DeviceMesh& mesh, const std::vector<const Program*>& programs);

}  // namespace weft::detail
