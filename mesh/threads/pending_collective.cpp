#include "weft/mesh/threads/pending_collective.h"

#include <algorithm>

namespace weft::detail {

void PendingCollective::plan(int rank) {
  find_segments(*collective, rank, static_cast<int>(participants.size()), segments);
  segment_ends.clear();
  for (const TransferSegment& segment : segments) segment_ends.push_back(elements() + segment.count);
  claimed = 0;
}

void PendingCollective::move_piece(Range piece, CopyEngine& worker, std::span<const void*> scratch) const {
  for (PendingCollective* participant : participants) {
    if (participant) worker.wait_until_ready(*participant->engine);
  }
  for (size_t index = std::ranges::upper_bound(segment_ends, piece.begin) - segment_ends.begin(); piece.size() > 0;
       ++index) {
    const TransferSegment& segment = segments[index];
    const DType dtype = collective->transfers[segment.transfer].dtype;
    const int64_t count = std::min(piece.end, segment_ends[index]) - piece.begin;
    const int64_t skipped = (piece.begin - (segment_ends[index] - segment.count)) * size_of(dtype);
    const auto transfer = [&](size_t rank) -> auto& {
      return participants[rank]->collective->transfers[segment.transfer];
    };
    const auto input = [&](size_t rank) {
      return static_cast<const std::byte*>(transfer(rank).input) + segment.input_offset + skipped;
    };
    const auto output = [&](size_t rank) {
      return static_cast<std::byte*>(transfer(rank).output) + segment.output_offset + skipped;
    };

    const Range receivers = segment.to == TransferSegment::kEveryRank ? Range{0, std::ssize(participants)}
                                                                      : Range{segment.to, segment.to + 1};
    const bool summed = segment.from == TransferSegment::kEveryRank;
    if (summed) {
      for (size_t rank = 0; rank < participants.size(); ++rank) scratch[rank] = input(rank);
      worker.sum(scratch, output(receivers.begin), count, dtype);
    }
    const std::byte* result = summed ? output(receivers.begin) : input(segment.from);
    for (int64_t rank = receivers.begin; rank < receivers.end; ++rank) {
      if (output(rank) != result) worker.copy(result, output(rank), count * size_of(dtype));
    }
    piece.begin += count;
  }
  for (PendingCollective* participant : participants) {
    if (participant) worker.mark_done(*participant->engine);
  }
}

}  // namespace weft::detail
