#pragma once

#include <memory>
#include <vector>

#include "weft/mesh/routes.h"
#include "weft/mesh/threads/courier.h"
#include "weft/runtime/shape.h"

namespace weft {

/// One rank's part in a collective, from its start to its wait. A rank reuses its posts, vectors and all.
struct Post {
  /// The ranks that a post meets: all of the group, or a sender and a receiver.
  struct Channel {
    int from = Route::kEveryRank;
    int to = Route::kEveryRank;

    bool includes(int rank) const { return from == Route::kEveryRank || rank == from || rank == to; }
    bool operator==(const Channel&) const = default;
  };

  std::unique_ptr<Courier> courier;
  const Collective* collective = nullptr;  ///< Null while the post is free.
  Channel channel;
  Post* leader = nullptr;  ///< Set once all the parties have started: the post of the lowest rank.
  bool done = false;

  // Only in a leader: the work, as the elements of all the routes end to end.
  std::vector<Post*> parties;  ///< By rank in the group; null for one outside the channel.
  std::vector<Route> routes;
  std::vector<int64_t> route_ends;
  int64_t claimed = 0;
  int workers = 0;

  int64_t elements() const { return route_ends.empty() ? 0 : route_ends.back(); }

  /// Makes this the leader-to-be of `collective`, as `rank` of the group.
  void plan(int rank);
  /// Moves `piece` of a leader's elements, straight from the parties' inputs to their outputs.
  void carry(Range piece, Courier& worker, std::span<const void*> scratch) const;
};

}  // namespace weft
