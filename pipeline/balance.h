#pragma once

#include <span>
#include <vector>

namespace weft::detail {

/// Divides a row of items into `parts` runs of at least one, so that the costliest run costs as little as it can.
/// Returns the index of the first item of each run. Needs at least `parts` items.
std::vector<size_t> balance(std::span<const double> costs, size_t parts);

}  // namespace weft::detail
