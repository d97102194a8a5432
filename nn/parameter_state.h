#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "weft/nn/parameter.h"

namespace weft {

/// Flat memory for all of a model's parameters on one rank, so that an update is a few long kernels.
struct Slabs {
  Tensor master;
  Tensor compute;  ///< The same as `master` when computing in f32.
  Tensor grad;     ///< Covers the parameters that aren't frozen, which come first.
};

/// Elements that a tensor takes up in a slab: each starts on a 16-byte boundary, and the gaps stay zero.
inline int64_t slab_size(const Shape& local_shape) { return round_up<int64_t>(product(local_shape), 8); }

/// The tensor of `shape` that starts at `offset` in a slab.
inline Tensor slab_view(const Tensor& slab, int64_t offset, const Shape& shape) {
  return slab.slice({offset, offset + product(shape)}).reshape(shape);
}

/// Memory that gradients add up in from one backward pass to the next.
struct Accumulator {
  Layout layout;
  Tensor local;
  bool filled = false;

  /// A write the first time, so that nothing ever has to be zeroed.
  Operand claim() { return std::exchange(filled, true) ? add_to(local) : write_to(local); }
};

struct ParameterState {
  Shape shape;
  Init init;
  bool frozen = false;
  Layout compute_layout;  ///< As ops see it.
  Layout layout;          ///< As it is stored: FSDP's split comes on top.

  /// In a pipeline, the stage that owns the master weight. The others have an empty shard of it.
  std::optional<Split> stage;
  bool used_here = true;  ///< A stage that uses a parameter that it doesn't own has a compute copy and a gradient.

  // Set by `materialize`.
  std::string name;
  DeviceMesh mesh;
  std::shared_ptr<Slabs> slabs;
  Range span;  ///< In the slabs, with the gap that follows.
  Tensor master;
  Tensor compute;
  Accumulator grad;
  uint64_t version = 0;  ///< Goes up whenever the weight changes.

  /// While set, backward passes add gradients to `unreduced`, and communicate nothing for this parameter.
  bool postpone_reduction = false;
  std::vector<Accumulator> unreduced;

  bool materialized() const { return slabs != nullptr; }
  bool owned_here(const DeviceMesh& whole) const {
    return !stage || whole.root_axis(stage->axis).rank() == stage->owner;
  }

  /// Of the master weight and the optimizer's state.
  Layout master_layout() const {
    Layout result = layout;
    if (stage) result.dims[0].push_back(*stage);
    return result;
  }
};

struct Parameter::Shared {
  std::shared_ptr<ParameterState> state;
  std::shared_ptr<ParameterUnit> unit;
};

}  // namespace weft
