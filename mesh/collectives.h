#pragma once

#include <span>
#include <string>
#include <vector>

#include "weft/mesh/device_mesh.h"
#include "weft/runtime/program.h"
#include "weft/runtime/tensor.h"

namespace weft {

/// A Transfer between contiguous tensors. A send has no output, and a receive no input.
struct TensorTransfer {
  Tensor input;
  Tensor output;
  std::vector<int64_t> counts;
};

/// The Action::detail of a collective.
struct CollectiveCall {
  DeviceMesh mesh;
  Collective collective;
};

/// For edits of a program. Its operands are each transfer's input and output in turn.
Action collective_action(const DeviceMesh& mesh, Collective collective);

/// Emits one collective over the ranks of `mesh`, as an instruction named like "all_gather(dp)" and labelled with the
/// recorder's scope. Outside a recording it has finished on return. On one rank it is only a copy, if that.
void emit_collective(const DeviceMesh& mesh, Collective::Kind kind, std::span<const TensorTransfer> transfers,
                     int peer = 0);

}  // namespace weft
