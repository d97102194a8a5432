#pragma once

#include <vector>

#include "weft/dtensor/layout.h"
#include "weft/runtime/recorder.h"

namespace weft::detail {

/// A change of one tensor's layout.
struct Move {
  Tensor local;
  Shape shape;  ///< Global.
  Layout from;
  Layout to;
  Operand destination;  ///< Optional. Where it allows, the last collective writes straight into it.
};

/// Emits the collectives that make the moves and returns the new local tensors; a move that changes nothing and has
/// no destination returns its input. Hops of one kind on one axis share a collective, whichever moves they belong to.
/// Splits of dimension 0 are sent from where they lie and received where they belong; others are packed.
std::vector<Tensor> relocate(const DeviceMesh& mesh, const std::vector<Move>& moves);

inline Tensor relocate(const DeviceMesh& mesh, const Move& move) { return relocate(mesh, std::vector{move}).front(); }

/// The same, where the axes of `group` split rows one after another, as they do for FSDP over a flattened mesh. Moves
/// that begin by gathering or reduce-scattering over each of them do so in one collective over them all. Every rank
/// must have made the group's communicator.
std::vector<Tensor> relocate_over(const DeviceMesh& group, std::vector<Move> moves);

}  // namespace weft::detail
