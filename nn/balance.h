#pragma once

#include "weft/dtensor/ops/loss.h"

namespace weft {

/// The rows that a model's layers work on: [tokens, features], which hold whole sequences.
struct TokenRows {
  int64_t seq = 0;    ///< The tokens in each. A layer that reads `targets` doesn't need it.
  DTensor positions;  ///< For packed documents, i32 [batch, seq]: each token's index in its document. Otherwise null.
  DTensor targets;    ///< i32 [batch, seq], or null. One that is negative doesn't count.
};

/// How evenly a router spreads its tokens. Both ratios are sums over the rows, so neither depends on the mesh or on the
/// size of a micro-batch. A row that is not packed is one document.
struct Balance {
  /// For each document, experts × Σ (an expert's choices per token × its mean probability), weighted by the document's
  /// counted targets. It is k under an even load. Only the probabilities get a gradient.
  Loss loss;
  /// The load of a row's busiest expert, over the mean load. Documents with no target, as padding is, are left out.
  Loss imbalance;
  DTensor is_padding;  ///< i32 [tokens, 1]: whether the token is in such a document.
};

/// `probabilities` is [tokens, experts], and `choices` is i32 [tokens, k]. A negative choice is no expert.
Balance measure_balance(const DTensor& probabilities, const DTensor& choices, const TokenRows& rows);

}  // namespace weft
