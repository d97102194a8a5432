#pragma once

#include <cstdint>

namespace weft::detail {

/// Where `index` goes in a shuffle of 0 to `size` - 1 that depends on `seed` and `epoch` alone. It takes constant
/// time on average, and no memory. Checkpoints rely on it never changing.
int64_t shuffled_index(int64_t index, int64_t size, uint64_t seed, uint64_t epoch);

}  // namespace weft::detail
