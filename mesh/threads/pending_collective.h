#pragma once

#include <memory>
#include <vector>

#include "weft/mesh/collective_checks.h"
#include "weft/mesh/segments.h"
#include "weft/mesh/threads/copy_engine.h"
#include "weft/runtime/shape.h"

namespace weft::detail {

/// One rank's part in a collective, from its start to its wait. A rank reuses these objects and their vectors, so that
/// a step allocates nothing.
struct PendingCollective {
  /// The ranks that take part: all of the group, or a sender and a receiver.
  struct Channel {
    int from = TransferSegment::kEveryRank;
    int to = TransferSegment::kEveryRank;

    bool includes(int rank) const { return from == TransferSegment::kEveryRank || rank == from || rank == to; }
    bool operator==(const Channel&) const = default;
  };

  std::unique_ptr<CopyEngine> engine;
  const Collective* collective = nullptr;  ///< Null while this slot is free.
  uint64_t fingerprint = 0;
  Channel channel;
  /// The lowest rank's part, which keeps track of the work for all. It is set once every participant has started.
  PendingCollective* leader = nullptr;
  bool done = false;

  // The rest is used only in a leader. The work is numbered as the elements of all the segments, laid end to end.
  std::vector<PendingCollective*> participants;  ///< By rank in the group; null for one outside the channel.
  std::vector<TransferSegment> segments;
  std::vector<int64_t> segment_ends;
  int64_t claimed = 0;  ///< How many elements ranks have taken on so far.
  int workers = 0;      ///< How many ranks are moving a piece now.

  int64_t elements() const { return segment_ends.empty() ? 0 : segment_ends.back(); }

  /// Lists the work of `collective`. The rank that will lead it, `rank` of the group, calls this as it starts.
  void plan(int rank);
  /// Moves `piece` of a leader's elements, straight from the participants' inputs to their outputs.
  void move_piece(Range piece, CopyEngine& worker, std::span<const void*> scratch) const;
};

}  // namespace weft::detail
