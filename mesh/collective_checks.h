#pragma once

#include <span>
#include <string>

#include "weft/mesh/communicator.h"
#include "weft/runtime/hash.h"

// The checks that every back end makes on a collective, and the errors that they all word alike. The ranks that
// an error names are those of the whole mesh.

namespace weft::detail {

/// Throws unless the counts, types and peer make sense for `rank` in a group of `size`.
void check_well_formed(const Collective& collective, int rank, int size);

/// `all_reduce of 8 f32 for "blocks.0"`. Collectives that disagree read differently.
std::string describe(const Collective& collective);

/// A hash of everything that the ranks of a collective must agree on. A send and the receive that fits it have the
/// same fingerprint. It allocates nothing.
uint64_t fingerprint(const Collective& collective);

/// What one rank has started, as plain bytes that can be sent to another.
struct CollectiveSummary {
  CollectiveSummary() = default;
  explicit CollectiveSummary(const Collective& collective);

  uint64_t fingerprint = 0;
  char description[2032] = {};  ///< Cut short if need be, and always ended by a zero byte.
};

/// Throws an error that quotes both sides, unless the two ranks have started the same collective, or a send and a
/// receive that fit each other.
void check_agreement(int rank, const CollectiveSummary& started, int other_rank,
                     const CollectiveSummary& other_started);

/// The error for when `rank` has `started` a collective and the `awaited` ranks have not joined it in time.
std::string describe_timeout(int rank, std::span<const int> awaited, const std::string& started);

/// The error for when `rank` has `started` a collective with a peer that has already finished its work.
std::string describe_early_return(int returned_rank, int rank, const std::string& started);

}  // namespace weft::detail
