#pragma once

#include <cstdint>

namespace weft {

/// What a collective does with the counts of each of its transfers.
enum class CollectiveKind : uint8_t {
  all_gather,      ///< Rank r gives counts[r] elements; every output holds them all.
  reduce_scatter,  ///< Every input holds all the pieces; rank r gets the sum of piece r, of counts[r] elements.
  all_reduce,      ///< Every output is the sum of the inputs, of counts[0] elements. May be in place.
  all_to_all,      ///< Rank `from` gives counts[from * size + to] elements to rank `to`.
  broadcast,       ///< Every output gets counts[0] elements from the input of rank `peer`. May be in place.
  send,            ///< counts[0] elements of input go to `peer`, whose receives match in order.
  receive,         ///< counts[0] elements of output come from `peer`.
};

/// "all_gather"
inline const char* name_of(CollectiveKind kind) {
  constexpr const char* kNames[] = {"all_gather", "reduce_scatter", "all_reduce", "all_to_all",
                                    "broadcast",  "send",           "receive"};
  return kNames[static_cast<int>(kind)];
}

inline bool is_point_to_point(CollectiveKind kind) {
  return kind == CollectiveKind::send || kind == CollectiveKind::receive;
}

}  // namespace weft
