#pragma once

#include <cstdint>

namespace weft::testing {

/// How often the calling thread has called operator new. Add allocations.cpp to the test's sources.
int64_t allocations_so_far();

}  // namespace weft::testing
