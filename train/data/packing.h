#pragma once

#include <optional>
#include <span>
#include <vector>

#include "weft/train/data/document_file.h"

namespace weft {

/// What becomes of a document that is longer than a row.
enum class TooLong {
  refuse,
  split,  ///< It goes on in other rows, as new documents. Each target is kept, but the later ones lose their context.
  cut,    ///< Its start is kept.
  drop,
};

namespace detail {

/// Says which documents share each row. A document of n tokens takes n - 1 places, since its last token is only a
/// target.
///
/// It packs by best fit, longest first, as TRL does. It needs only the count of documents of each length, so it holds
/// nothing for each document or row: rows are described by patterns, such as "5,000 rows have one document of 300
/// tokens and two of 106". Which documents of those lengths they get is drawn again for each epoch. So every epoch has
/// the same number of rows, and any row can be found without those before it. Checkpoints rely on this never changing.
class Packing {
 public:
  /// All or part of a document.
  struct Piece {
    int64_t document = 0;  ///< Its place in the table that the groups describe.
    int64_t offset = 0;    ///< The first token of the document that the piece has.
    int64_t size = 0;      ///< The places that it takes.
  };

  /// With TooLong::refuse it leaves the long documents out, for the caller to report.
  Packing(std::span<const DocumentGroup> groups, int64_t seq, TooLong too_long);

  int64_t rows() const { return rows_; }
  /// The places that are filled, in all the rows.
  int64_t tokens() const { return tokens_; }
  /// How many documents are longer than a row.
  int64_t too_long() const { return too_long_; }

  /// Replaces `pieces` with those of a row. With no `seed`, documents of one length come in the order of their table.
  void find(int64_t row, std::optional<uint64_t> seed, uint64_t epoch, std::vector<Piece>& pieces) const;

 private:
  /// Pieces of one size, from one group. Each document gives `per_document` of them, starting at token `offset`.
  struct Source {
    int64_t first_piece = 0;  ///< Among all those of this size.
    int64_t first_document = 0;
    int64_t offset = 0;
    int64_t per_document = 1;
  };
  /// All the pieces of one size.
  struct Pile {
    int64_t size = 0;
    int64_t count = 0;
    std::vector<Source> sources;
  };
  /// Row i of a pattern takes `per_row` pieces from a pile, starting at `first + i * per_row`.
  struct Slot {
    size_t pile = 0;
    int64_t first = 0;
    int64_t per_row = 0;
  };
  struct Pattern {
    int64_t rows = 0;
    std::vector<Slot> slots;
    int64_t first_row = 0;
  };

  void make_piles(std::span<const DocumentGroup> groups, int64_t seq, TooLong too_long);
  void make_patterns(int64_t seq);

  std::vector<Pile> piles_;  ///< The longest come first.
  std::vector<Pattern> patterns_;
  int64_t rows_ = 0, tokens_ = 0, too_long_ = 0;
};

}  // namespace detail

}  // namespace weft
