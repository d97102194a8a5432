#pragma once

#include <span>
#include <string>
#include <vector>

#include "weft/mesh/communicator.h"

// What a collective means, for the back ends that carry it out.

namespace weft {

/// One copy or sum within a collective. Offsets are in bytes, from a transfer's input and output.
struct Route {
  static constexpr int kEveryRank = -1;

  size_t transfer = 0;
  int from = 0;  ///< With kEveryRank, the sum of all the inputs in rank order.
  int to = 0;
  int64_t count = 0;
  int64_t input_offset = 0;
  int64_t output_offset = 0;
};

/// Replaces `routes` with those that make up `collective`, as `rank` of `size` started it. None is empty, and every
/// rank gets the same list.
void find_routes(const Collective& collective, int rank, int size, std::vector<Route>& routes);

/// Throws unless the counts, types and peer make sense for `rank` of `size`.
void check_well_formed(const Collective& collective, int rank, int size);

/// Whether two ranks' parts, of one collective or of a send and its receive, fit together.
bool agree(const Collective& a, const Collective& b);

/// `all_reduce of 8 f32 for "blocks.0"`. Collectives that disagree read differently.
std::string describe(const Collective& collective);

// Errors that every back end words alike. Ranks are those of the whole mesh.

std::string describe_mismatch(int rank, const std::string& started, int other_rank, const std::string& other_started);
std::string describe_timeout(int rank, std::span<const int> awaited, const std::string& started);
std::string describe_desertion(int returned_rank, int rank, const std::string& started);

}  // namespace weft
