#include "weft/fsdp/equal_shards.h"

#include "weft/dtensor/emit.h"
#include "weft/dtensor/route.h"
#include "weft/mesh/collectives.h"
#include "weft/nn/parameter_state.h"

namespace weft::detail {
namespace {

/// Calls copy(part of `whole`, the same part in `shards`) once or twice, for all of `whole`. Each row of
/// `shards` is one rank's padded shard of the contiguous `whole`.
template <class Copy>
void for_each_part(const Tensor& whole, const Tensor& shards, Copy copy) {
  const Tensor flat = whole.reshape({whole.size()});
  if (shards.contiguous()) return copy(flat, shards.reshape({shards.size()}).slice({0, flat.size()}));
  const int64_t width = shards.cols(), full = width > 0 ? flat.size() / width : 0, rest = flat.size() - full * width;
  copy(flat.slice({0, full * width}).reshape({full, width}), shards.slice({0, full}));
  if (rest > 0) copy(flat.slice({full * width, flat.size()}), shards.slice({full, full + 1}).columns({0, rest}));
}

/// Builds one collective whose transfers have the same count on every rank.
class EqualTransfers {
 public:
  EqualTransfers(const DeviceMesh& axis, DType dtype) : axis_(axis), dtype_(dtype) {}

  Tensor temporary(Shape shape) const { return Tensor::empty(axis_.device(), std::move(shape), dtype_); }
  void add(const Tensor& input, const Tensor& output, int64_t count) {
    transfers_.push_back({input, output, std::vector<int64_t>(axis_.size(), count)});
  }
  void emit(Collective::Kind kind) const {
    if (!transfers_.empty()) emit_collective(axis_, kind, transfers_);
  }

 private:
  const DeviceMesh& axis_;
  DType dtype_;
  std::vector<TensorTransfer> transfers_;
};

/// Whether the two are vectors whose shards follow each other in a slab.
bool are_neighbouring_vectors(const ParameterState& a, const ParameterState& b) {
  const size_t end = a.compute.byte_offset() + slab_size({a.padded_size(a.mesh)}) * size_of(a.compute.dtype());
  return a.is_vector() && b.is_vector() && b.is_fully_sharded() && a.compute.buffer() == b.compute.buffer() &&
         b.compute.byte_offset() == end;
}

/// Whether a member might share a GEMM with the one before or after it, as Q, K and V do.
bool has_neighbour_like_it(const ParameterUnit::Members& members, size_t index) {
  const auto is_like = [&](size_t other) {
    return other < members.size() && members[other]->is_vector() == members[index]->is_vector() &&
           (members[index]->is_vector() || members[other]->shape.back() == members[index]->shape.back());
  };
  return (index > 0 && is_like(index - 1)) || is_like(index + 1);
}

}  // namespace

std::vector<Tensor> all_gather_equal_shards(const DeviceMesh& axis, const ParameterUnit::Members& members) {
  const int64_t ranks = axis.size();
  const DType dtype = members[0]->compute.dtype();
  const auto whole_shape = [&](size_t i) { return members[i]->compute_layout.local_shape(axis, members[i]->shape); };
  const auto is_even = [&](size_t i) { return members[i]->padded_size(axis) * ranks == product(whole_shape(i)); };
  // Padding between two weights would keep them from sharing a GEMM, so those are copied out to lie side by side.
  std::vector<Tensor> gathered = side_by_side(members, dtype, [&](size_t i) {
    return members[i]->is_fully_sharded() && (is_even(i) || has_neighbour_like_it(members, i));
  });

  EqualTransfers transfers(axis, dtype);
  std::vector<std::pair<size_t, Tensor>> to_copy_out;
  for (size_t first = 0, last = 0; first < members.size(); first = ++last) {
    const ParameterState& member = *members[first];
    if (!member.is_fully_sharded()) {
      gathered[first] = member.compute;
      continue;
    }
    while (last + 1 < members.size() && are_neighbouring_vectors(*members[last], *members[last + 1])) ++last;
    const auto offset_of = [&](size_t i) {
      return static_cast<int64_t>(members[i]->compute.byte_offset() - member.compute.byte_offset()) / size_of(dtype);
    };
    const int64_t count = offset_of(last) + members[last]->padded_size(axis);
    const bool lands_in_place = first == last && is_even(first);
    const Tensor received = lands_in_place ? gathered[first] : transfers.temporary({ranks, count});
    transfers.add(member.compute.extended(count), received, count);
    if (!gathered[first]) {
      gathered[first] = slab_view(received.reshape({received.size()}), 0, whole_shape(first));
      continue;
    }
    for (size_t i = first; i <= last && !lands_in_place; ++i) {
      const Range place{offset_of(i), offset_of(i) + members[i]->padded_size(axis)};
      to_copy_out.emplace_back(i, first == last ? received : received.columns(place));
    }
  }
  transfers.emit(Collective::Kind::all_gather);
  for (const auto& [index, shards] : to_copy_out) {
    for_each_part(gathered[index], shards,
                  [&](const Tensor& to, const Tensor& from) { emit_copy(axis, from, write_to(to)); });
  }
  return gathered;
}

std::vector<Move> reduce_scatter_equal_shards(const DeviceMesh& axis, std::vector<Move> moves) {
  const int64_t ranks = axis.size();
  const auto copy_in = [&](const Tensor& whole, const Tensor& shards) {
    for_each_part(whole, shards, [&](const Tensor& from, const Tensor& to) { emit_copy(axis, from, write_to(to)); });
  };
  const auto padded_size = [&](const Tensor& whole) {
    return ceil_div(whole.shape()[0], ranks) * product(std::span(whole.shape()).subspan(1));
  };
  // Makes `move` go on from `received`, which has its padded shard at `offset`.
  const auto continue_from = [&](Move& move, const Tensor& received, int64_t offset) {
    move.local = slab_view(received, offset, move.from.local_shape(axis, move.shape));
  };

  EqualTransfers transfers(axis, DType::f32);
  std::vector<Move*> vectors;
  int64_t vectors_count = 0;
  for (Move& move : moves) {
    const std::vector<Hop> hops = route(axis.root().shape(), move.shape, move.from, move.to);
    if (hops.empty() || hops[0].kind != Hop::Kind::reduce_scatter ||
        hops[0].after.split_by(axis.root_axes(0)[0]) != std::pair{size_t{0}, Split{hops[0].axis}}) {
      continue;
    }
    move.from = hops[0].after;
    move.local = contiguous(axis, move.local);
    const int64_t count = padded_size(move.local);
    if (move.shape.size() == 1) {
      vectors.push_back(&move);
      vectors_count += count;
      continue;
    }
    // The last shards may run on into whatever follows the gradient in memory.
    Tensor sent = move.local.extended(ranks * count);
    if (!sent) copy_in(move.local, sent = transfers.temporary({ranks, count}));
    if (hops.size() == 1 && ranks * count == move.local.size() && move.destination.access == Access::write) {
      transfers.add(sent, move.destination.tensor, count);
      move.local = {};
    } else {
      const Tensor received = transfers.temporary({count});
      transfers.add(sent, received, count);
      continue_from(move, received, 0);
    }
  }

  if (!vectors.empty()) {
    const Tensor sent = transfers.temporary({ranks, vectors_count}), received = transfers.temporary({vectors_count});
    transfers.add(sent, received, vectors_count);
    Range place;
    for (Move* move : vectors) {
      place = {place.end, place.end + padded_size(move->local)};
      copy_in(move->local, sent.columns(place));
      continue_from(*move, received, place.begin);
    }
  }
  transfers.emit(Collective::Kind::reduce_scatter);
  std::erase_if(moves, [](const Move& move) { return !move.local; });
  return moves;
}

}  // namespace weft::detail
