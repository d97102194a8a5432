#pragma once

#include "weft/mesh/device_mesh.h"
#include "weft/runtime/tensor.h"

namespace weft::detail {

struct NewtonSchulzOptions {
  int steps = 5;
  float epsilon = 1e-7F;
  /// Symmetric products are computed in strips of this many columns, from the diagonal down. With 0, the width is one
  /// that suits the device.
  int64_t strip = 0;
};

/// Muon's iteration on a local matrix, in that matrix's type. The result has the same singular vectors, and singular
/// values near 1. `x` is overwritten.
Tensor orthogonalize(const DeviceMesh& mesh, Tensor x, const NewtonSchulzOptions& options);

/// In proportion to the time that this takes.
double orthogonalization_cost(const Shape& shape);

}  // namespace weft::detail
