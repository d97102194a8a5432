#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "weft/nn/parameter.h"

namespace weft::detail {

/// Flat memory for a model's parameters on one rank, so that an update is a few long kernels. Parameters that are
/// frozen from the start have slabs of their own, in which `master` is `compute` and `grad` is null.
struct Slabs {
  /// Brings the compute copies up to date, if the master weights have been written to since they last were. Inside a
  /// recording it does nothing.
  void sync(const DeviceMesh& mesh);
  /// For an optimizer, which has just changed the master weights and their copies alike.
  void mark_updated() {
    ++compute.buffer()->writes;
    synced_writes = ++master.buffer()->writes;
  }

  Tensor master;
  Tensor compute;  ///< The same as `master` when computing in f32.
  Tensor grad;
  uint64_t synced_writes = 0;
};

/// The name of the instruction that fills a parameter's stand-in. See Recorder::set_weightless.
inline constexpr const char* kStandIn = "stand_in";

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

/// Where a parameter lives on the mesh. The parallel plan sets this, before the parameter has any memory.
struct ParameterPlacement {
  bool owned_here(const DeviceMesh& mesh) const { return !stage || mesh.root_axis(stage->axis).rank() == stage->owner; }
  /// Whether FSDP must gather it before ops can use it.
  bool is_fully_sharded() const { return layout != compute_layout; }
  /// Of the master weight and the optimizer's state.
  Layout master_layout() const;
  /// The elements in the largest of FSDP's shards. Every shard has room for as many, so that all can send as many.
  int64_t padded_size(const DeviceMesh& mesh) const;
  /// Slabs, units and optimizers all put matrices before vectors. The weights of neighbouring layers then stay
  /// neighbours, and so do their biases, which lets one kernel take them together.
  bool is_vector() const { return shape.size() < 2; }
  /// The key for that order. Adapters follow the other matrices, so that they don't come between Q, K and V.
  std::pair<bool, bool> order() const { return {is_vector(), is_adapter}; }
  /// The placement of its rows in 8 bits. Each shard of the last dimension has scales of its own, and counts as whole.
  ParameterPlacement quantized(const DeviceMesh& mesh) const;

  Shape shape;
  Layout compute_layout;  ///< As ops see it.
  Layout layout;          ///< As it is stored: FSDP's split comes on top.
  bool is_adapter = false;
  /// In a pipeline, the stage that owns the master weight. The others have an empty shard of it.
  std::optional<Split> stage;
  bool used_here = true;  ///< A stage that uses a parameter that it doesn't own has a compute copy and a gradient.
};

/// This rank's memory for a parameter, which `materialize` provides.
struct ParameterStorage {
  bool materialized() const { return slabs != nullptr; }

  DeviceMesh mesh;
  std::shared_ptr<Slabs> slabs;
  Range span;  ///< In the slabs, with the gap that follows.
  Tensor master;
  Tensor compute;
  Accumulator grad;
  std::vector<Accumulator> unreduced;  ///< Gradients that wait for their reduction, one for each layout.
};

struct ParameterState : ParameterPlacement, ParameterStorage {
  /// Then `compute` has its rows in 8 bits, and `master` is only a placeholder for those. See dtensor/quantized.h.
  bool is_held_quantized() const { return master && master.buffer()->quantized; }
  /// Whether it will be so, once it has memory.
  bool is_to_be_held_quantized() const { return frozen && quantizes_if_frozen; }
  /// Whether its unit provides it in 8 bits: if it is held so, or if FSDP then has less to gather.
  bool arrives_quantized() const;
  /// That of `compute`.
  ParameterPlacement compute_placement() const;

  std::string name;  ///< Set by `materialize`.
  Init init;
  bool frozen = false;
  GemmDType gemm_dtype = GemmDType::none;
  bool quantizes_if_frozen = false;
  bool syncs_gradient = true;  ///< See Module::set_gradient_sync.
  /// The forward pass in which `value` was last called, and the recorder's serial number at its first call there.
  uint64_t read_in_pass = 0, read_at = 0;
  uint64_t version = 0;  ///< Goes up with each update or assignment.
};

}  // namespace weft::detail

struct weft::Parameter::Shared {
  std::shared_ptr<detail::ParameterState> state;
  std::shared_ptr<detail::ParameterUnit> unit;
};
