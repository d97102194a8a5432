#include "weft/mesh/segments.h"

#include <algorithm>

namespace weft::detail {
namespace {

/// A piece is read where its sender's previous one ends, and written where its receiver's previous one does.
void add_all_pairs(const Transfer& transfer, size_t index, int size, std::vector<TransferSegment>& segments) {
  const int64_t width = size_of(transfer.dtype), first = std::ssize(segments);
  for (int from = 0; from < size; ++from) {
    int64_t read_at = 0;
    for (int to = 0; to < size; ++to) {
      const int64_t count = transfer.counts[static_cast<size_t>(from) * size + to];
      const TransferSegment before = from > 0 ? segments[segments.size() - size] : TransferSegment{};
      segments.push_back({index, from, to, count, read_at, before.output_offset + before.count * width});
      read_at += count * width;
    }
  }
  const auto is_empty = [](const TransferSegment& segment) { return segment.count == 0; };
  segments.erase(std::remove_if(segments.begin() + first, segments.end(), is_empty), segments.end());
}

}  // namespace

void find_segments(const Collective& collective, int rank, int size, std::vector<TransferSegment>& segments) {
  using Kind = Collective::Kind;
  constexpr int kAll = TransferSegment::kEveryRank;
  segments.clear();
  for (size_t index = 0; index < collective.transfers.size(); ++index) {
    const Transfer& transfer = collective.transfers[index];
    const std::vector<int64_t>& counts = transfer.counts;
    const auto add = [&](int from, int to, int64_t count, int64_t read_at = 0, int64_t write_at = 0) {
      const int64_t width = size_of(transfer.dtype);
      if (count > 0) segments.push_back({index, from, to, count, read_at * width, write_at * width});
    };
    int64_t before = 0;
    switch (collective.kind) {
      case Kind::all_gather:
        for (int from = 0; from < size; before += counts[from++]) add(from, kAll, counts[from], 0, before);
        break;
      case Kind::reduce_scatter:
        for (int to = 0; to < size; before += counts[to++]) add(kAll, to, counts[to], before);
        break;
      case Kind::all_to_all: add_all_pairs(transfer, index, size, segments); break;
      case Kind::all_reduce: add(kAll, kAll, counts[0]); break;
      case Kind::broadcast: add(collective.peer, kAll, counts[0]); break;
      case Kind::send: add(rank, collective.peer, counts[0]); break;
      case Kind::receive: add(collective.peer, rank, counts[0]); break;
    }
  }
}

}  // namespace weft::detail
