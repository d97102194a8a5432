#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "weft/dtensor/route.h"
#include "weft/dtensor/signature.h"

namespace weft::detail {

/// An all-gather or a reduce-scatter of rows, cut into one exchange for each other rank, so that one piece travels
/// while another is multiplied. This is asynchronous tensor parallelism. In step s, each rank sends a piece to the rank
/// s places ahead of it.
class Ring {
 public:
  /// A ring for taking a tensor of `shape` from one layout to another. There is none unless the change is a single
  /// collective of `kind` on the first dimension, and the recording's AsyncTp option asks for it.
  static std::optional<Ring> find(Hop::Kind kind, const DeviceMesh& mesh, const Shape& shape, const Layout& from,
                                  const Layout& to);

  /// The local shape of all the pieces together.
  const Shape& whole_shape() const { return whole_shape_; }

  /// Fills `whole` with every rank's `own` rows, and calls `multiply` as each piece arrives, this rank's first.
  void all_gather(const Tensor& own, const Tensor& whole, const std::function<void(Range rows)>& multiply) const;

  /// Calls `multiply` to write this rank's term of each piece into `out`, its own piece last, and sends each term to
  /// its owner. Returns the sum of the terms of this rank's piece, which is taken in f32.
  Tensor reduce_scatter(DType dtype, const std::function<void(Range rows, const Tensor& out)>& multiply) const;

 private:
  Ring(DeviceMesh axis, Split split, Shape whole_shape);

  /// The rank `steps` places ahead of this one, or behind it if negative.
  int ahead(int steps) const { return (axis_.rank() + steps + axis_.size()) % axis_.size(); }
  Range piece(int rank) const { return split_.piece({0, whole_shape_[0]}, rank, axis_.size()); }
  Shape piece_shape(int rank) const;
  /// Each rank sends its own piece, or with `to_owner` its term of the receiver's.
  Emitted start_exchange(int step, bool to_owner, const Tensor& input, const Tensor& output) const;

  DeviceMesh axis_;
  Split split_;
  Shape whole_shape_;
};

}  // namespace weft::detail
