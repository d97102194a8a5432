#include "weft/mesh/threads/post.h"

#include <algorithm>

namespace weft {

void Post::plan(int rank) {
  find_routes(*collective, rank, static_cast<int>(parties.size()), routes);
  route_ends.clear();
  for (const Route& route : routes) route_ends.push_back(elements() + route.count);
  claimed = 0;
}

void Post::carry(Range piece, Courier& worker, std::span<const void*> scratch) const {
  for (Post* party : parties) {
    if (party) worker.collect(*party->courier);
  }
  for (size_t index = std::ranges::upper_bound(route_ends, piece.begin) - route_ends.begin(); piece.size() > 0;
       ++index) {
    const Route& route = routes[index];
    const DType dtype = collective->transfers[route.transfer].dtype;
    const int64_t count = std::min(piece.end, route_ends[index]) - piece.begin;
    const int64_t skipped = (piece.begin - (route_ends[index] - route.count)) * size_of(dtype);
    const auto transfer = [&](size_t rank) -> auto& { return parties[rank]->collective->transfers[route.transfer]; };
    const auto input = [&](size_t rank) {
      return static_cast<const std::byte*>(transfer(rank).input) + route.input_offset + skipped;
    };
    const auto output = [&](size_t rank) {
      return static_cast<std::byte*>(transfer(rank).output) + route.output_offset + skipped;
    };

    const Range receivers =
        route.to == Route::kEveryRank ? Range{0, std::ssize(parties)} : Range{route.to, route.to + 1};
    const bool summed = route.from == Route::kEveryRank;
    if (summed) {
      for (size_t rank = 0; rank < parties.size(); ++rank) scratch[rank] = input(rank);
      worker.sum(scratch, output(receivers.begin), count, dtype);
    }
    const std::byte* result = summed ? output(receivers.begin) : input(route.from);
    for (int64_t rank = receivers.begin; rank < receivers.end; ++rank) {
      if (output(rank) != result) worker.copy(result, output(rank), count * size_of(dtype));
    }
    piece.begin += count;
  }
  for (Post* party : parties) {
    if (party) worker.deliver(*party->courier);
  }
}

}  // namespace weft
