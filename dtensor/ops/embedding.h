#pragma once

#include "weft/dtensor/dtensor.h"

namespace weft {

/// The rows of `table` ([vocabulary, width]) that the i32 `ids` name. A table sharded on its rows gives a Partial.
/// Looking up `padding_id` gives its row no gradient.
DTensor embedding(const DTensor& ids, const DTensor& table, int64_t padding_id = -1);

}  // namespace weft
