#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace weft {

class Device;
class Recipe;

/// One lifetime of a buffer's contents: device memory, or a claim on the arena of the program being recorded.
struct Allocation {
  size_t bytes = 0;
  std::shared_ptr<std::byte> memory;  ///< Null in an arena.
  uint64_t epoch = 0;                 ///< In an arena: the recording that it belongs to.
  bool written = false;               ///< Whether an instruction has been emitted that writes to it.

  bool in_arena() const { return memory == nullptr; }
};

/// The storage that tensors are views of. An evicted buffer has no allocation, only the recipe that refills it;
/// a placeholder has neither.
struct Buffer {
  std::shared_ptr<Device> device;
  size_t bytes = 0;
  std::shared_ptr<Allocation> allocation;
  std::shared_ptr<Recipe> recipe;
};

}  // namespace weft
