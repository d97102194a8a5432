#pragma once

#include <vector>

#include "weft/dtensor/layout.h"

namespace weft::detail {

/// A change of placement on one mesh axis.
struct Hop {
  enum class Kind {
    slice,           ///< Replicate to Shard, with no communication.
    keep_on_first,   ///< Replicate to Partial, with no communication.
    all_gather,      ///< Shard to Replicate.
    all_to_all,      ///< Shard to Shard of another dimension.
    reduce_scatter,  ///< Partial to Shard.
    all_reduce,      ///< Partial to Replicate.
  };

  Kind kind;
  int axis;
  Layout before;
  Layout after;
};

/// The hops that take a tensor of `shape` from one layout to another; none if both hold the same elements.
/// It depends on no rank's coordinates. Hops that shrink the local tensor come first, and those that grow it last.
std::vector<Hop> route(const MeshShape& mesh, const Shape& shape, const Layout& from, const Layout& to);

}  // namespace weft::detail
