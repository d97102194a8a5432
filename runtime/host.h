#pragma once

#include <cstddef>
#include <string>
#include <vector>

// What the host gives this process. `root` is the folder that holds proc/ and sys/.

namespace weft::detail {

/// The cores in the affinity mask, or fewer under a control group's quota. At least 1.
int available_cores(const std::string& root = "/");

/// Memory that several processes may draw on together.
struct MemoryPool {
  std::string name;  ///< The same in all those processes, and in no other on any host.
  size_t free = 0;
};

/// Everything that bounds this process's memory. First comes what the host has without swapping. Then come the limits
/// of its control group, of each group above that, and of `ulimit -v`, where they are set.
std::vector<MemoryPool> memory_pools(const std::string& root = "/");
/// The least that any of them has free.
size_t available_memory(const std::string& root = "/");
/// The name of the first.
std::string host_memory_name(const std::string& root = "/");

}  // namespace weft::detail
