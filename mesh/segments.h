#pragma once

#include <vector>

#include "weft/mesh/communicator.h"

// Breaks a collective down into plain copies and sums, so that a back end needs no code for each kind of collective.

namespace weft::detail {

/// One copy or sum of `count` consecutive elements. For example, an all-gather has a segment from each rank to
/// kEveryRank, and a reduce-scatter has one from kEveryRank to each rank.
struct TransferSegment {
  static constexpr int kEveryRank = -1;

  size_t transfer = 0;  ///< An index into the collective's transfers.
  int from = 0;         ///< kEveryRank means the sum of all the ranks' inputs, in rank order.
  int to = 0;
  int64_t count = 0;
  int64_t input_offset = 0;   ///< In bytes, from the transfer's input.
  int64_t output_offset = 0;  ///< In bytes, from the transfer's output.
};

/// Replaces `segments` with those that make up `collective`, as `rank` in a group of `size` started it. None is empty,
/// and every rank gets the same list.
void find_segments(const Collective& collective, int rank, int size, std::vector<TransferSegment>& segments);

}  // namespace weft::detail
