#include "weft/mesh/segments.h"

namespace weft::detail {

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
      case Kind::all_to_all:
        for (int pair = 0; pair < size * size; ++pair) {
          const int from = pair / size, to = pair % size;
          before = to == 0 ? 0 : before + counts[pair - 1];
          int64_t received = 0;
          for (int earlier = to; earlier < pair; earlier += size) received += counts[earlier];
          add(from, to, counts[pair], before, received);
        }
        break;
      case Kind::all_reduce: add(kAll, kAll, counts[0]); break;
      case Kind::broadcast: add(collective.peer, kAll, counts[0]); break;
      case Kind::send: add(rank, collective.peer, counts[0]); break;
      case Kind::receive: add(collective.peer, rank, counts[0]); break;
    }
  }
}

}  // namespace weft::detail
