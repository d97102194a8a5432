#pragma once

#include <cstdint>

namespace weft::testing {

/// How often the calling thread has called operator new. Add allocations.cpp to the test's sources.
int64_t allocations_so_far();

/// The same for all the threads of the process together. Starting a std::thread counts, since that allocates.
int64_t allocations_of_all_threads();

}  // namespace weft::testing
