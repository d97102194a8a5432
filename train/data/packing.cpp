#include "weft/train/data/packing.h"

#include <algorithm>
#include <map>
#include <set>

#include "weft/runtime/error.h"
#include "weft/train/data/permutation.h"

namespace weft::detail {

Packing::Packing(std::span<const DocumentGroup> groups, int64_t seq, TooLong too_long) {
  check(seq > 0, "a sequence needs at least one token, not {}.", seq);
  make_piles(groups, seq, too_long);
  make_patterns(seq);
  for (Pattern& pattern : patterns_) {
    pattern.first_row = rows_;
    rows_ += pattern.rows;
  }
}

void Packing::make_piles(std::span<const DocumentGroup> groups, int64_t seq, TooLong too_long) {
  std::map<int64_t, Pile, std::greater<>> by_size;
  for (const DocumentGroup& group : groups) {
    const auto add = [&](int64_t size, int64_t offset, int64_t per_document) {
      Pile& pile = by_size[size];
      pile.size = size;
      pile.sources.push_back({pile.count, group.first, offset, per_document});
      pile.count += group.count * per_document;
      tokens_ += group.count * per_document * size;
    };
    const int64_t size = group.length - 1;
    if (size <= seq) {
      add(size, 0, 1);
      continue;
    }
    too_long_ += group.count;
    if (too_long == TooLong::cut) add(seq, 0, 1);
    if (too_long != TooLong::split) continue;
    add(seq, 0, size / seq);
    if (size % seq > 0) add(size % seq, size - size % seq, 1);
  }
  for (auto& [size, pile] : by_size) piles_.push_back(std::move(pile));
}

// Best fit puts each piece in the fullest row that has room for it. That row then stays the fullest until it has no
// more room, so whole runs of like rows can be filled at once.
void Packing::make_patterns(int64_t seq) {
  std::set<std::pair<int64_t, size_t>> open;  // Each pattern's room, and its index.
  for (size_t pile = 0; pile < piles_.size(); ++pile) {
    const int64_t size = piles_[pile].size, count = piles_[pile].count;
    for (int64_t placed = 0; placed < count;) {
      const auto fullest = open.lower_bound({size, 0});
      const bool starts_rows = fullest == open.end();
      const int64_t room = starts_rows ? seq : fullest->first, per_row = std::min(room / size, count - placed);
      size_t filled = patterns_.size();
      const int64_t rows = (count - placed) / per_row;
      if (starts_rows) {
        patterns_.push_back({rows, {}});
      } else if (Pattern& old = patterns_[fullest->second]; rows < old.rows) {
        // The first rows get pieces and become a pattern of their own. The others stay as they are.
        Pattern first{rows, old.slots};
        old.rows -= rows;
        for (Slot& slot : old.slots) slot.first += rows * slot.per_row;
        patterns_.push_back(std::move(first));
      } else {
        filled = fullest->second;
        open.erase(fullest);
      }
      patterns_[filled].slots.push_back({pile, placed, per_row});
      placed += patterns_[filled].rows * per_row;
      open.emplace(room - per_row * size, filled);
    }
  }
}

void Packing::find(int64_t row, std::optional<uint64_t> seed, uint64_t epoch, std::vector<Piece>& pieces) const {
  const Pattern& pattern = *std::prev(std::ranges::upper_bound(patterns_, row, {}, &Pattern::first_row));
  pieces.clear();
  for (const Slot& slot : pattern.slots) {
    const Pile& pile = piles_[slot.pile];
    for (int64_t taken = 0; taken < slot.per_row; ++taken) {
      int64_t index = slot.first + (row - pattern.first_row) * slot.per_row + taken;
      // Two piles of the same count mustn't be shuffled alike, or their documents would always share rows.
      if (seed) index = shuffled_index(index, pile.count, *seed + (static_cast<uint64_t>(pile.size) << 32), epoch);
      const Source& source = *std::prev(std::ranges::upper_bound(pile.sources, index, {}, &Source::first_piece));
      index -= source.first_piece;
      pieces.push_back({source.first_document + index / source.per_document,
                        source.offset + index % source.per_document * pile.size, pile.size});
    }
  }
}

}  // namespace weft::detail
