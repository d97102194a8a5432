#pragma once

#include "weft/kernels/attention_mask.h"
#include "weft/kernels/cpu/panels.h"

namespace weft::detail::cpu {

inline constexpr int64_t kKeyBlock = 64;
inline constexpr int64_t kQueryBlock = 64;  ///< At most.

/// The most queries in a block, where a query sees up to `keys`. Half of a block on the diagonal is masked, which
/// matters more than the block's size where there are few keys.
inline int64_t query_block_for(const AttentionOptions& options, int64_t keys) {
  return options.causal && keys <= 512 ? kQueryBlock / 2 : kQueryBlock;
}

/// One sequence's mask, in a thread's scratch memory. It cuts the queries into blocks, and says which blocks of keys
/// each of those meets. A block of queries ends where a document does, so that it doesn't meet the keys of two.
class AttentionBlocks {
 public:
  struct Block {
    Range queries;
    Range keys;    ///< Covers all that any of the queries sees, from the start of a panel and in whole strips.
    Range common;  ///< The keys that all of them see.
  };

  AttentionBlocks(const AttentionOptions& options, const formulas::KeyLimits& limits, Scratch& scratch)
      : options_(options),
        limits_(limits),
        first_(scratch.take<int32_t>(options.seq + kPanel)),
        end_(scratch.take<int32_t>(options.seq + kPanel)),
        blocks_(scratch.take<Block>(options.seq)) {}

  void set_sequence(int64_t sequence);

  /// Past the last block, the result has no queries.
  Block operator[](int64_t index) const { return index < count_ ? blocks_[index] : Block{}; }
  /// Covers the keys of every block. No other key is read.
  Range keys_in_use() const { return in_use_; }

  /// Calls body(keys, is_first) for each block of keys of which `block` sees any. Returns whether there was one.
  template <class Body>
  bool for_key_blocks(const Block& block, const Body& body) const {
    bool any = false;
    for_pieces(block.keys, kKeyBlock, [&](Range keys) {
      if (!sees_any(block, keys)) return;
      body(keys, !any);
      any = true;
    });
    return any;
  }

  /// Sets the scores to -inf where the query (a column) does not see the key (a row).
  void mask(const View& scores, const Block& block, Range keys) const;

 private:
  Block block_from(int64_t query) const;
  bool sees_any(const Block& block, Range keys) const;

  AttentionOptions options_;
  formulas::KeyLimits limits_;
  int32_t* first_;  ///< For each query, and for a panel of queries past the last, which see nothing.
  int32_t* end_;
  Block* blocks_;
  int64_t count_ = 0;
  Range in_use_;
};

}  // namespace weft::detail::cpu
