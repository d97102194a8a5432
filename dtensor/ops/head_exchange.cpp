#include "weft/dtensor/ops/head_exchange.h"

#include <algorithm>
#include <ranges>
#include <set>

#include "weft/mesh/collectives.h"

namespace weft::detail {
namespace {

/// A tensor with no memory that is laid out like x, but replicated over the `axes`.
DTensor stand_in_without(const DTensor& x, AxisSet axes) {
  Layout layout = x.layout();
  layout.partial &= ~axes;
  for (auto& splits : layout.dims) std::erase_if(splits, [&](Split split) { return axes & axis_bit(split.axis); });
  const Shape local = layout.local_shape(x.mesh(), x.shape());
  return {Tensor::placeholder(x.mesh().device(), local, x.dtype()), x.mesh(), x.shape(), layout};
}

/// The rows of each rank along the axis of the split that is `depth` places before the last, counted from the first
/// row that they share out.
std::vector<Range> rows_by_rank(const DTensor& x, size_t depth) {
  Layout outer = x.layout();
  std::vector<Split>& splits = outer.dims[0];
  const Split split = splits[splits.size() - 1 - depth];
  splits.resize(splits.size() - 1 - depth);
  const Range whole{0, outer.local_range(x.mesh(), x.shape(), 0).size()};
  const int ranks = x.mesh().shape()[split.axis].size;
  std::vector<Range> rows(ranks);
  for (int rank = 0; rank < ranks; ++rank) rows[rank] = split.piece(whole, rank, ranks);
  return rows;
}

}  // namespace

std::vector<Split> splits_within_samples(const DTensor& x, int64_t seq) {
  const std::vector<Split>& splits = x.layout().dims[0];
  std::set<int64_t> piece_sizes{x.shape()[0]};
  for (auto split = splits.begin(); split != splits.end(); ++split) {
    const int parts = x.mesh().shape()[split->axis].size;
    for (const int64_t size : std::exchange(piece_sizes, {})) {
      for (int i = 0; i < parts; ++i) piece_sizes.insert(split->piece({0, size}, i, parts).size());
    }
    if (std::ranges::any_of(piece_sizes, [&](int64_t size) { return size % seq != 0; })) return {split, splits.end()};
  }
  return {};
}

Sharding propagate_around(const std::vector<Split>& traded, const Signature& signature,
                          const std::vector<DTensor>& inputs) {
  AxisSet axes = 0;
  for (const Split& split : traded) axes |= axis_bit(split.axis);
  std::vector<DTensor> stand_ins = inputs;
  for (DTensor& input : stand_ins) {
    if (input && axes != 0) input = stand_in_without(input, axes);
  }
  Sharding sharding = propagate("attention", signature, stand_ins);

  const auto split_rows = [&](Sharding::Port& port, const DTensor& like) {
    for (const Split& split : traded) {
      // Keys that this axis splits already are cut where they are.
      const auto own = like.layout().split_by(split.axis);
      for (Layout* layout : {&port.layout, &port.gradient})
        layout->dims[0].push_back(own && own->first == 0 ? own->second : Split{split.axis});
    }
  };
  split_rows(sharding.inputs[0], inputs[0]);
  split_rows(sharding.inputs[1], inputs[1]);
  split_rows(sharding.inputs[2], inputs[1]);
  split_rows(sharding.outputs[0], inputs[0]);
  return sharding;
}

HeadExchange::HeadExchange(const OpCall& op, size_t axes, int64_t head_dim, int64_t group) {
  const DTensor &q = op.inputs()[0], &k = op.inputs()[1];
  query_heads_ = {q.local_range(1).begin / head_dim, q.local_range(1).end / head_dim};
  kv_heads_ = {k.local_range(1).begin / head_dim, k.local_range(1).end / head_dim};
  std::vector<Split> by_head = q.layout().dims[1];
  for (size_t depth = 0; depth < axes; ++depth) {
    by_head.push_back({q.layout().dims[0].rbegin()[static_cast<ptrdiff_t>(depth)].axis, head_dim});
    const Range held_queries = query_heads_, held_keys = kv_heads_;
    const auto columns_of = [&](Range heads, Range held) {
      return Range{(heads.begin - held.begin) * head_dim, (heads.end - held.begin) * head_dim};
    };
    Trade trade{op.mesh().root_axis(by_head.back().axis),
                {.rows = rows_by_rank(q, depth), .width = held_queries.size() * head_dim},
                {.rows = rows_by_rank(k, depth), .width = held_keys.size() * head_dim}};
    for (int rank = 0; rank < trade.axis.size(); ++rank) {
      const Range queries = Split{.grain = 1}.piece(held_queries, rank, trade.axis.size());
      const Range keys = queries.size() > 0 ? Range{queries.begin / group, ceil_div(queries.end, group)}
                                            : Range{held_keys.end, held_keys.end};
      trade.queries.columns.push_back(columns_of(queries, held_queries));
      trade.keys.columns.push_back(columns_of(keys, held_keys));
      if (rank != trade.axis.rank()) continue;
      query_heads_ = queries;
      kv_heads_ = keys;
    }
    trades_.push_back(std::move(trade));
  }
  if (OpObserver* observer = op.mesh().device().recorder().op_observer(); observer && axes > 0)
    observer->observe_heads(q.shape()[1], by_head, group * head_dim);
}

std::vector<int64_t> HeadExchange::Shares::counts(bool to_heads) const {
  std::vector<int64_t> counts;
  for (size_t from = 0; from < rows.size(); ++from) {
    for (size_t to = 0; to < rows.size(); ++to)
      counts.push_back(rows[to_heads ? from : to].size() * columns[to_heads ? to : from].size());
  }
  return counts;
}

int64_t HeadExchange::Shares::packed_width() const {
  int64_t total = 0;
  for (const Range& range : columns) total += range.size();
  return total;
}

bool HeadExchange::Shares::has_each_column_once() const {
  const auto is_apart = [](Range a, Range b) { return a.end != b.begin; };
  return packed_width() == width && std::ranges::adjacent_find(columns, is_apart) == columns.end();
}

// Empty pieces are copied too. Otherwise the collective would be dead code on a rank that has nothing.
template <class Copy>
void HeadExchange::Shares::for_each_piece(const Tensor& block, const Tensor& packed, Copy copy) const {
  int64_t offset = 0;
  for (const Range& range : columns) {
    const Tensor piece = block.columns(range);
    copy(piece, packed.slice({offset, offset + piece.size()}).reshape(piece.shape()));
    offset += piece.size();
  }
}

std::vector<Tensor> HeadExchange::to_heads(std::vector<Part> parts) const {
  for (const Trade& trade : trades_) {
    const DeviceMesh& mesh = trade.axis;
    std::vector<TensorTransfer> transfers;
    for (Part& part : parts) {
      const Shares& shares = trade.shares_of(part);
      const DType dtype = part.local.dtype();
      const Tensor packed = Tensor::empty(mesh.device(), {part.local.rows() * shares.packed_width()}, dtype);
      shares.for_each_piece(part.local, packed,
                            [&](const Tensor& piece, const Tensor& place) { emit_copy(mesh, piece, write_to(place)); });
      part.local = Tensor::empty(mesh.device(), {shares.rows.back().end, shares.columns[mesh.rank()].size()}, dtype);
      transfers.push_back({packed, part.local, shares.counts(true)});
    }
    emit_collective(mesh, Collective::Kind::all_to_all, transfers);
  }
  std::vector<Tensor> locals(parts.size());
  std::ranges::transform(parts, locals.begin(), &Part::local);
  return locals;
}

void HeadExchange::to_tokens(std::vector<Part> parts) const {
  for (const Trade& trade : std::views::reverse(trades_)) {
    const DeviceMesh& mesh = trade.axis;
    std::vector<TensorTransfer> transfers;
    for (const Part& part : parts) {
      const Shares& shares = trade.shares_of(part);
      const int64_t size = shares.rows[mesh.rank()].size() * shares.packed_width();
      transfers.push_back({part.local, Tensor::empty(mesh.device(), {size}, part.local.dtype()), shares.counts(false)});
    }
    emit_collective(mesh, Collective::Kind::all_to_all, transfers);

    for (size_t i = 0; i < parts.size(); ++i) {
      Part& part = parts[i];
      const Shares& shares = trade.shares_of(part);
      part.local =
          &trade == &trades_.front()
              ? part.destination
              : Tensor::empty(mesh.device(), {shares.rows[mesh.rank()].size(), shares.width}, part.local.dtype());
      const bool adds = !shares.has_each_column_once();
      if (adds) emit_map(mesh, "zero", formulas::Fill{}, {write_to(part.local)});
      shares.for_each_piece(part.local, transfers[i].output, [&](const Tensor& piece, const Tensor& place) {
        emit_copy(mesh, place, adds ? add_to(piece) : write_to(piece));
      });
    }
  }
}

}  // namespace weft::detail
