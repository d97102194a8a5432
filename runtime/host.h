#pragma once

#include <cstddef>
#include <string>

// What the host gives this process. `root` is the folder that holds proc/ and sys/.

namespace weft::detail {

/// The cores in the affinity mask, or fewer under a control group's quota. At least 1.
int available_cores(const std::string& root = "/");

/// The bytes that could be allocated without swapping, or fewer under a control group's or the process's limit.
size_t available_memory(const std::string& root = "/");
/// The same for processes that draw on that memory together: on one running kernel, under the same limits.
std::string host_memory_name(const std::string& root = "/");

}  // namespace weft::detail
