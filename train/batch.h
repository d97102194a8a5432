#pragma once

#include <map>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "weft/dtensor/dtensor.h"

namespace weft {

/// What a step trains on: named tensors of any type. Dimension 0 of each counts the samples of the global batch, and is
/// sharded over the data-parallel axes with kBySample.
struct Batch {
  /// Adds a tensor, or replaces the one of that name.
  Batch& set(const std::string& name, DTensor tensor);
  /// Throws if there is none of that name, where `find` returns a null DTensor.
  const DTensor& operator[](std::string_view name) const;
  const DTensor& find(std::string_view name) const;
  bool contains(std::string_view name) const { return static_cast<bool>(find(name)); }

  /// Calls `visit(name, tensor)` for each tensor.
  template <class Visit>
  void for_each(const Visit& visit) const {
    if (tokens) visit(std::string_view("tokens"), tokens);
    if (targets) visit(std::string_view("targets"), targets);
    for (const auto& [name, tensor] : others) visit(std::string_view(name), tensor);
  }
  /// A batch with `change(tensor)` under each name.
  template <class Change>
  Batch transform(const Change& change) const {
    Batch changed;
    for_each([&](std::string_view name, const DTensor& tensor) { changed.set(std::string(name), change(tensor)); });
    return changed;
  }

  /// The first that `for_each` visits. The others are sharded as it is.
  const DTensor& first() const;
  /// Over all ranks.
  int64_t samples() const;
  const DeviceMesh& mesh() const { return first().mesh(); }

  /// The tensors named "tokens" and "targets", which may be absent. For a language model they are i32 [batch, seq], and
  /// a negative target is ignored.
  DTensor tokens;
  DTensor targets;
  std::map<std::string, DTensor, std::less<>> others = {};
};

/// Deals out whole samples as evenly as can be.
inline constexpr Shard kBySample{.dim = 0, .grain = 1};

/// One of a batch's tensors in host memory, a sample after the other.
struct HostSamples {
  std::string name;
  Shape sample_shape;  ///< Empty for one value a sample, such as a label.
  std::variant<std::span<const int32_t>, std::span<const float>> values;
  DType float_type = DType::f32;  ///< What floats are stored as.
};

/// The batch whose samples every rank of `data_mesh` has in full. Each keeps its share, without communicating.
Batch global_batch(const DeviceMesh& data_mesh, const std::vector<HostSamples>& tensors);

/// The batch of all ranks' own samples, in the order of the ranks, which all call this. Each has up to `rows` samples,
/// or none. Nothing is padded: if some have fewer, the batch is shorter, and its samples are dealt out evenly again.
Batch local_batch(const DeviceMesh& data_mesh, int64_t rows, const std::vector<HostSamples>& tensors);
/// The same for sequences of `seq` tokens and their targets.
Batch local_batch(const DeviceMesh& data_mesh, int64_t rows, int64_t seq, std::span<const int32_t> tokens,
                  std::span<const int32_t> targets);

/// A global batch of `samples` sequences of `seq` zeros, sharded over `data_mesh`.
Batch zero_batch(const DeviceMesh& data_mesh, int64_t samples, int64_t seq);

}  // namespace weft
