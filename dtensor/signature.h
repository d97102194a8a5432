#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "weft/dtensor/dtensor.h"

namespace weft {

/// An op's sharding rule. For each mesh axis, one factor or none is chosen to be split. Then:
///  1. A tensor with that factor is sharded on it; an input without it is replicated; an output without it is partial.
///  2. The gradient of a shard is a shard, that of a replicated input is partial, and that of a partial output is
///     replicated.
///  3. With no factor chosen, everything is replicated, gradients too.
struct Signature {
  /// A letter for each dimension of each input and output, as in "... i, o i -> ... o". "..." stands for any leading
  /// dimensions, the same wherever it appears, and "_" for a dimension that has no factor.
  std::string factors;
  /// The letters of the factors that can't be split.
  std::string whole;
  /// Factors made of this many indivisible blocks, such as heads. Their extents may differ between operands.
  std::map<char, int64_t> blocks;
  /// The inputs whose shards choose before the others', by index. Otherwise the earlier input chooses.
  std::vector<size_t> weights;
  /// The inputs that are only added to the first output, such as a bias. One rank's share of a partial sum has them.
  std::vector<size_t> addends;
  /// The inputs that may be null.
  std::vector<size_t> optional;
  /// Whether op(a + a', b + b') = op(a, b) + op(a', b'), so that inputs which are all partial can stay so.
  bool linear = false;
  /// Needed only where the inputs don't give the extent of each output factor.
  std::vector<Shape> output_shapes;
};

/// What a signature decides for one call.
struct Sharding {
  /// The factor of one dimension.
  struct Factor {
    int id = 0;          ///< The same for all the dimensions that have it.
    int64_t blocks = 1;  ///< How many pieces it may be cut into at most.
    bool operator==(const Factor&) const = default;
  };
  /// How an op needs one input or makes one output.
  struct Port {
    Shape shape;
    Layout layout;
    Layout gradient;
    std::vector<Factor> factors;
    bool operator==(const Port&) const = default;
  };

  std::vector<Port> inputs;
  std::vector<Port> outputs;
  bool linear = false;      ///< As in the Signature.
  bool is_product = false;  ///< Whether it is linear in each input on its own, while the others stay as they are.
  bool repeats = false;     ///< Whether the output is the same all along each dimension that has no factor.
};

/// Checks the inputs' shapes against the signature and follows their layouts.
Sharding propagate(std::string_view op, const Signature& signature, std::span<const DTensor> inputs);

}  // namespace weft
