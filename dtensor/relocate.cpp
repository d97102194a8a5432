#include "weft/dtensor/relocate.h"

#include <algorithm>
#include <deque>

#include "weft/dtensor/emit.h"
#include "weft/dtensor/route.h"
#include "weft/mesh/collectives.h"

namespace weft::detail {
namespace {

/// A local block cut along one dimension into a piece for each rank of an axis.
struct Pieces {
  size_t dim = 0;
  std::vector<Range> ranges;

  /// The cut by `axis`, if `cut` has one and `whole` is the same layout without it.
  static std::optional<Pieces> find(const DeviceMesh& axis, int axis_index, const Layout& cut, const Shape& whole) {
    const auto found = cut.split_by(axis_index);
    if (!found) return std::nullopt;
    const auto& [dim, split] = *found;
    Pieces pieces{dim};
    for (int i = 0; i < axis.size(); ++i) pieces.ranges.push_back(split.piece({0, whole[dim]}, i, axis.size()));
    return pieces;
  }

  /// Elements in piece `index` of a block of `shape`.
  int64_t count(std::span<const int64_t> shape, size_t index) const {
    return product(shape.first(dim)) * ranges[index].size() * product(shape.subspan(dim + 1));
  }

  /// Piece `index` of a contiguous block, as a matrix.
  Tensor view(const Tensor& block, size_t index) const { return block.section(dim, ranges[index]); }

  /// Calls copy(piece in `block`, the same piece in `packed`), where the pieces follow each other.
  template <class Copy>
  void for_each(const Tensor& block, const Tensor& packed, Copy copy) const {
    int64_t offset = 0;
    for (size_t i = 0; i < ranges.size(); ++i) {
      const Tensor piece = view(block, i);
      copy(piece, packed.slice({offset, offset + piece.size()}).reshape(piece.shape()));
      offset += piece.size();
    }
  }
};

/// One tensor's part in one hop.
class HopTransfer {
 public:
  HopTransfer(const DeviceMesh& mesh, const Shape& shape, const Hop& hop, const Tensor& input, Tensor output)
      : mesh_(mesh),
        axis_(mesh.root_axis(hop.axis)),
        kind_(hop.kind),
        input_(contiguous(mesh, input)),
        output_(output ? std::move(output)
                       : Tensor::empty(mesh.device(), hop.after.local_shape(mesh, shape), input.dtype())),
        sent_(Pieces::find(axis_, hop.axis, hop.after, input_.shape())),
        received_(Pieces::find(axis_, hop.axis, hop.before, output_.shape())) {}

  const Tensor& output() const { return output_; }

  /// Communicators sum only floats.
  bool sums_integers() const {
    return input_.dtype() == DType::i32 && (kind_ == Hop::Kind::all_reduce || kind_ == Hop::Kind::reduce_scatter);
  }

  /// Gathers the terms, and adds them up exactly on each rank.
  void sum_integers() const {
    const Tensor terms = Tensor::empty(mesh_.device(), {axis_.size(), input_.size()}, DType::i32);
    const std::vector<int64_t> counts(axis_.size(), input_.size());
    emit_collective(axis_, Collective::Kind::all_gather, {{{input_, terms, counts}}});
    const Tensor sums = sent_ ? Tensor::empty(mesh_.device(), input_.shape(), DType::i32) : output_;
    emit_sum(mesh_, terms, write_to(sums.reshape({1, sums.size()})));
    if (sent_) keep_own_piece(sums);
  }

  void run_locally() const {
    if (kind_ == Hop::Kind::slice) return keep_own_piece(input_);
    emit_map(mesh_, "keep_on_first", formulas::KeepIf{axis_.rank() == 0}, {input_, write_to(output_)});
  }

  TensorTransfer pack() const {
    const auto staging = [&](const std::optional<Pieces>& pieces, const Tensor& block) {
      return needs_packing(pieces) ? Tensor::empty(mesh_.device(), {block.size()}, block.dtype()) : block;
    };
    TensorTransfer transfer{staging(sent_, input_), staging(received_, output_), counts()};
    if (needs_packing(sent_)) {
      sent_->for_each(input_, transfer.input,
                      [&](const Tensor& piece, const Tensor& packed) { emit_copy(mesh_, piece, write_to(packed)); });
    }
    return transfer;
  }

  void unpack(const TensorTransfer& transfer) const {
    if (!needs_packing(received_)) return;
    received_->for_each(output_, transfer.output,
                        [&](const Tensor& piece, const Tensor& packed) { emit_copy(mesh_, packed, write_to(piece)); });
  }

 private:
  void keep_own_piece(const Tensor& block) const {
    const Tensor piece = sent_->view(block, axis_.rank());
    emit_copy(mesh_, piece, write_to(output_.reshape(piece.shape())));
  }

  static bool needs_packing(const std::optional<Pieces>& pieces) { return pieces && pieces->dim > 0; }

  std::vector<int64_t> counts() const {
    if (kind_ == Hop::Kind::all_reduce) return {input_.size()};
    std::vector<int64_t> counts;
    for (int from = 0; from < axis_.size(); ++from) {
      if (kind_ == Hop::Kind::all_gather) counts.push_back(received_->count(output_.shape(), from));
      if (kind_ == Hop::Kind::reduce_scatter) counts.push_back(sent_->count(input_.shape(), from));
      if (kind_ != Hop::Kind::all_to_all) continue;
      Shape block = input_.shape();
      block[received_->dim] = received_->ranges[from].size();
      for (int to = 0; to < axis_.size(); ++to) counts.push_back(sent_->count(block, to));
    }
    return counts;
  }

  DeviceMesh mesh_, axis_;
  Hop::Kind kind_;
  Tensor input_, output_;
  std::optional<Pieces> sent_;      ///< How the input is dealt out, if it is.
  std::optional<Pieces> received_;  ///< How the output is put together, if it is.
};

std::optional<Collective::Kind> collective_for(Hop::Kind kind) {
  switch (kind) {
    case Hop::Kind::all_gather: return Collective::Kind::all_gather;
    case Hop::Kind::all_to_all: return Collective::Kind::all_to_all;
    case Hop::Kind::reduce_scatter: return Collective::Kind::reduce_scatter;
    case Hop::Kind::all_reduce: return Collective::Kind::all_reduce;
    default: return std::nullopt;
  }
}

void run_hop(const DeviceMesh& axis, Hop::Kind kind, const std::vector<HopTransfer>& parts) {
  const auto collective = collective_for(kind);
  if (!collective) {
    for (const HopTransfer& part : parts) part.run_locally();
    return;
  }
  if (parts[0].sums_integers()) {
    for (const HopTransfer& part : parts) part.sum_integers();
    return;
  }
  std::vector<TensorTransfer> transfers;
  transfers.reserve(parts.size());
  for (const HopTransfer& part : parts) transfers.push_back(part.pack());
  emit_collective(axis, *collective, transfers);
  for (size_t i = 0; i < parts.size(); ++i) parts[i].unpack(transfers[i]);
}

bool lands_in_place(const Move& move) {
  const Tensor& tensor = move.destination.tensor;
  return tensor && move.destination.access == Access::write && tensor.contiguous() &&
         tensor.dtype() == move.local.dtype();
}

/// If the route of `move` begins with a hop of `kind` on the rows for each of the `axes`, returns one transfer that
/// does the work of those hops, and makes `move` go on from its output.
std::optional<TensorTransfer> merge_first_hops(const DeviceMesh& mesh, const std::vector<int>& axes, Hop::Kind kind,
                                               Move& move) {
  const std::vector<Hop> hops = route(mesh.shape(), move.shape, move.from, move.to);
  if (hops.size() < axes.size()) return std::nullopt;
  const bool gathers = kind == Hop::Kind::all_gather;
  const Layout& reached = hops[axes.size() - 1].after;
  const Shape whole = (gathers ? reached : move.from).local_shape(mesh, move.shape);

  std::vector<int64_t> counts;  // In rows at first, for the ranks of the axes so far.
  for (size_t i = 0; i < axes.size(); ++i) {
    const Hop& hop = hops[gathers ? axes.size() - 1 - i : i];
    if (hop.kind != kind || hop.axis != axes[i]) return std::nullopt;
    const auto [dim, split] = *(gathers ? hop.before : hop.after).split_by(hop.axis);
    if (dim != 0) return std::nullopt;
    if (i == 0) counts = {whole[0]};
    const int parts = mesh.shape()[hop.axis].size;
    for (const int64_t rows : std::exchange(counts, {})) {
      for (int part = 0; part < parts; ++part) counts.push_back(split.piece({0, rows}, part, parts).size());
    }
  }
  for (int64_t& count : counts) count *= product(std::span(whole).subspan(1));

  const Tensor input = contiguous(mesh, move.local);
  move.local = hops.size() == axes.size() && lands_in_place(move)
                   ? std::exchange(move.destination, {}).tensor
                   : Tensor::empty(mesh.device(), reached.local_shape(mesh, move.shape), input.dtype());
  move.from = reached;
  return TensorTransfer{input, move.local, counts};
}

}  // namespace

std::vector<Tensor> relocate_over(const DeviceMesh& group, std::vector<Move> moves) {
  std::vector<int> axes = group.flatten("group").root_axes(0);
  std::erase_if(axes, [&](int axis) { return (axes_of(group) & axis_bit(axis)) == 0; });
  for (const Hop::Kind kind : {Hop::Kind::all_gather, Hop::Kind::reduce_scatter}) {
    std::vector<TensorTransfer> transfers;
    for (size_t i = 0; i < moves.size() && axes.size() > 1; ++i) {
      if (auto transfer = merge_first_hops(group.root(), axes, kind, moves[i])) transfers.push_back(*transfer);
    }
    if (!transfers.empty()) emit_collective(group, *collective_for(kind), transfers);
  }
  return relocate(group.root(), moves);
}

std::vector<Tensor> relocate(const DeviceMesh& mesh, const std::vector<Move>& moves) {
  std::vector<Tensor> locals;
  std::vector<std::deque<Hop>> routes;
  std::vector<bool> landed;
  for (const Move& move : moves) {
    const std::vector<Hop> hops = route(mesh.root().shape(), move.shape, move.from, move.to);
    locals.push_back(move.local);
    routes.emplace_back(hops.begin(), hops.end());
    landed.push_back(!hops.empty() && lands_in_place(move));
  }

  for (size_t leader = 0; leader < moves.size(); ++leader) {
    while (!routes[leader].empty()) {
      const Hop::Kind kind = routes[leader].front().kind;
      const int axis = routes[leader].front().axis;
      std::vector<HopTransfer> parts;
      for (size_t i = leader; i < moves.size(); ++i) {
        auto& hops = routes[i];
        if (hops.empty() || hops.front().kind != kind || hops.front().axis != axis ||
            (moves[i].local.dtype() == DType::i32) != (moves[leader].local.dtype() == DType::i32)) {
          continue;
        }
        const Tensor output = hops.size() == 1 && landed[i] ? moves[i].destination.tensor : Tensor{};
        locals[i] = parts.emplace_back(mesh, moves[i].shape, hops.front(), locals[i], output).output();
        hops.pop_front();
      }
      run_hop(mesh.root_axis(axis), kind, parts);
    }
  }

  for (size_t i = 0; i < moves.size(); ++i) {
    if (landed[i] || !moves[i].destination.tensor) continue;
    emit_copy(mesh, locals[i], moves[i].destination);
    locals[i] = moves[i].destination.tensor;
  }
  return locals;
}

}  // namespace weft::detail
