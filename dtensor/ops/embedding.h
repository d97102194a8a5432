#pragma once

#include "weft/dtensor/signature.h"

namespace weft {

/// The rows of `table` ([vocabulary, width]) that the i32 `ids` name. A table sharded on its rows gives a Partial.
/// Looking up `padding_id` gives its row no gradient.
DTensor embedding(const OpArgument& ids, const DTensor& table, int64_t padding_id = -1);

namespace detail {

inline Signature embedding_signature() { return {.factors = "..., v d -> ... d", .weights = {1}}; }

}  // namespace detail

/// For learned positions: i32 of the shape and layout of `tokens`, holding each one's index along the last dimension.
DTensor positions(const DTensor& tokens);

}  // namespace weft
