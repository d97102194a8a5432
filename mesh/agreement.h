#pragma once

#include <string>
#include <string_view>

#include "weft/mesh/device_mesh.h"

// Checks that ranks are about to do the same thing. Every rank of the mesh calls them, and all get the same error.

namespace weft::detail {

/// Throws unless `text` is the same on all ranks of `mesh`, quoting the first line that differs on two of them.
/// `name` says what it is, as in "the model". It communicates at once, even inside a recording.
void check_same_on_all_ranks(const DeviceMesh& mesh, std::string_view name, std::string_view text);

/// The error for two texts that differ.
std::string describe_difference(std::string_view name, int rank, std::string_view text, int other_rank,
                                std::string_view other_text);

}  // namespace weft::detail
