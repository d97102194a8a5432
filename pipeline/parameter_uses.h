#pragma once

#include <vector>

#include "weft/nn/micro_batch_schedule.h"

namespace weft::detail {

/// A stage that reads a parameter of a split model.
struct ParameterUse {
  int owner() const;

  Parameter parameter;
  int stage = 0;
  /// Whether the objective depends on it there. If it does nowhere, the parameter has no gradient and doesn't decay, as
  /// on one device.
  bool has_gradient = false;
};

/// Runs `forward` muted in all stages, inside a recording. Every rank gets the same list, in the order of first use.
std::vector<ParameterUse> find_parameter_uses(const DeviceMesh& stages, const std::function<Objective()>& forward);

}  // namespace weft::detail
