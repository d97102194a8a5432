#include "weft/kernels/cpu/workers.h"

namespace weft::detail::cpu {

int64_t Workers::tasks_for(int64_t items, int64_t elements) const {
  constexpr int64_t kLeastElements = 1 << 14;  // Any fewer take less time than handing them to another thread.
  constexpr int64_t kTasksPerThread = 4;       // Lets the others make up for a thread that is late.
  const int64_t most = threads() == 1 ? 1 : kTasksPerThread * threads();
  return std::max<int64_t>(1, std::min({items, elements / kLeastElements, most}));
}

View Workers::shared_matrix(int64_t rows, int64_t cols) {
  return Scratch(reserve(shared_, rows * cols * size_of(DType::f32))).matrix(rows, cols);
}

std::byte* Workers::reserve(Block& block, int64_t bytes) {
  // A block that is to fill the L2 cache needs a huge page, or some of the cache's sets get more than their share.
  constexpr int64_t kHugePage = 2 << 20;
  if (block.memory == nullptr || block.bytes < bytes) {
    block = {};
    const int64_t size = bytes >= kHugePage / 4 ? round_up(bytes, kHugePage) : bytes;
    block = {device_.allocate(size), size};
  }
  return block.memory.get();
}

}  // namespace weft::detail::cpu
