#pragma once

#include <span>
#include <string>
#include <vector>

#include "weft/mesh/device_mesh.h"
#include "weft/runtime/recorder.h"

namespace weft {

/// A Transfer between contiguous tensors. A send has no output, and a receive no input.
struct TensorTransfer {
  Tensor input;
  Tensor output;
  std::vector<int64_t> counts;
};

/// Emits one collective over the ranks of `mesh`, as an instruction named like "all_gather(dp)" and labelled with the
/// recorder's scope. Outside a recording it has finished on return. On one rank it is only a copy, if that.
/// A send or receive may describe its `contents`. A Trainer refuses a step in which the two ends' descriptions differ.
void emit_collective(const DeviceMesh& mesh, Collective::Kind kind, std::span<const TensorTransfer> transfers,
                     int peer = 0, std::string_view contents = {});

namespace detail {

/// Emits only the start of a collective over two ranks or more. Pass the result to Recorder::wait.
[[nodiscard]] Emitted start_collective(const DeviceMesh& mesh, Collective::Kind kind,
                                       std::span<const TensorTransfer> transfers);

}  // namespace detail

}  // namespace weft
