#pragma once

#include <vector>

#include "weft/dtensor/op.h"

// Attention needs whole sequences, but only a few heads at a time. So where a mesh axis splits the tokens of a sample,
// an all-to-all trades that split for one of the heads, as in DeepSpeed's Ulysses. The work is then balanced under any
// mask, and the kernels are the ordinary ones.

namespace weft::detail {

/// The last splits of x's rows, from the first one that cuts through a sample of `seq` rows.
std::vector<Split> splits_within_samples(const DTensor& x, int64_t seq);

/// What `signature` decides for attention's inputs, of which q, k and v come first, as if the `traded` splits of q
/// weren't there. Those then split the rows of q, k, v and the output, and nothing else.
Sharding propagate_around(const std::vector<Split>& traded, const Signature& signature,
                          const std::vector<DTensor>& inputs);

/// Moves local tensors between the layouts of attention's operands and those in which its kernels work. Each rank gets
/// a run of query heads, and only the KV heads that those read. Two ranks may therefore get the same KV head, which no
/// Layout can say.
class HeadExchange {
 public:
  /// A matrix with the rows and heads of q, or those of k.
  struct Part {
    Tensor local;
    bool like_keys = false;
    Tensor destination = {};  ///< For `to_tokens`.
  };

  /// For the last `axes` splits of the rows of the op's q. With none, there is nothing to exchange.
  HeadExchange(const OpCall& op, size_t axes, int64_t head_dim, int64_t group);

  explicit operator bool() const { return !trades_.empty(); }
  /// The heads that this rank's kernel works on.
  Range query_heads() const { return query_heads_; }
  Range kv_heads() const { return kv_heads_; }

  /// Returns each part with whole samples and this rank's heads, after one all-to-all for each axis.
  std::vector<Tensor> to_heads(std::vector<Part> parts) const;
  /// The reverse, which writes each part's destination. The copies of a KV head are added up, as gradients must be.
  void to_tokens(std::vector<Part> parts) const;

 private:
  /// What each rank of an axis has: some rows of all `width` columns before the trade, and some columns of all the rows
  /// after it.
  struct Shares {
    std::vector<Range> rows, columns;
    int64_t width = 0;

    std::vector<int64_t> counts(bool to_heads) const;
    /// Calls copy(rank's columns of `block`, their place in `packed`) for each rank, where the pieces follow each
    /// other.
    template <class Copy>
    void for_each_piece(const Tensor& block, const Tensor& packed, Copy copy) const;
    int64_t packed_width() const;
    bool has_each_column_once() const;
  };
  struct Trade {
    DeviceMesh axis;
    Shares queries, keys;

    const Shares& shares_of(const Part& part) const { return part.like_keys ? keys : queries; }
  };

  std::vector<Trade> trades_;  ///< The innermost split's comes first.
  Range query_heads_, kv_heads_;
};

}  // namespace weft::detail
