#pragma once

#include <string_view>

#include "weft/mesh/device_mesh.h"

// A mesh's axes may have any names. These are the ones that the built-in models, the command and the search of plans
// give a meaning to.

namespace weft::detail {

inline constexpr const char* kPipelineAxis = "pp";
inline constexpr const char* kReplicaAxis = "replicate";
inline constexpr const char* kShardAxis = "dp";
inline constexpr const char* kExpertAxis = "ep";
inline constexpr const char* kContextAxis = "cp";
inline constexpr const char* kTensorAxis = "tp";

/// 1 if the mesh has no such axis.
int size_of_axis(const MeshShape& mesh, std::string_view name);

/// Those axes of `mesh` that a batch is divided over, outermost first.
MeshShape data_axes(const MeshShape& mesh);
/// Those that FSDP shards a weight over, outermost first.
MeshShape fsdp_axes(const MeshShape& mesh);

/// These axes with the ones that communicate most innermost, so that they join the closest ranks. Of the axes of one
/// rank only kShardAxis is there, and it always is. Throws for an axis that has no role.
MeshShape standard_mesh(const MeshShape& axes);

}  // namespace weft::detail
