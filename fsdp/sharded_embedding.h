#pragma once

#include "weft/nn/layers.h"

namespace weft::detail {

/// Makes `table` look its rows up in FSDP's shards, without gathering them, whenever that moves fewer bytes. The ids
/// are gathered instead, and the rows are reduce-scattered. It applies only while the weight is alone in its unit.
void look_up_in_shards(Embedding& table);

}  // namespace weft::detail
