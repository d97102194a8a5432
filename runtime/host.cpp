#include "weft/runtime/host.h"

#include <fmt/format.h>
#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstdint>
#include <fstream>
#include <limits>
#include <optional>
#include <thread>
#include <vector>

#include "weft/runtime/dtype.h"

namespace weft::detail {
namespace {

/// The number after the word `key` in a file, or the file's first word. Nothing where that is "max" or negative.
std::optional<int64_t> read_number(const std::string& path, const std::string& key = "") {
  std::ifstream file(path);
  for (std::string word; !key.empty() && file >> word && word != key;) {
  }
  int64_t number = 0;
  return file >> number && number >= 0 ? std::optional(number) : std::nullopt;
}

/// The folders of this process's control groups for `controller`, in either version, and of all their ancestors.
std::vector<std::string> control_groups(const std::string& root, const std::string& controller) {
  std::vector<std::string> folders;
  std::ifstream file(root + "/proc/self/cgroup");
  for (std::string id, controllers, path;
       getline(file, id, ':') && getline(file, controllers, ':') && getline(file, path);) {
    if (!controllers.empty() && fmt::format(",{},", controllers).find("," + controller + ",") == std::string::npos)
      continue;
    const std::string mount = fmt::format("{}/sys/fs/cgroup/{}", root, controllers);
    for (path += '/'; !path.empty(); path.pop_back()) {
      if (path.back() == '/') folders.push_back(mount + path);
    }
  }
  return folders;
}

/// What `ulimit -v` allows this process.
std::optional<int64_t> address_space_limit() {
  rlimit limit{};
  return getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur < INT64_MAX ? std::optional<int64_t>(limit.rlim_cur)
                                                                         : std::nullopt;
}

}  // namespace

int available_cores(const std::string& root) {
  cpu_set_t mask;
  int64_t cores =
      sched_getaffinity(0, sizeof mask, &mask) == 0 ? CPU_COUNT(&mask) : std::thread::hardware_concurrency();
  for (const std::string& folder : control_groups(root, "cpu")) {
    auto quota = read_number(folder + "cpu.max");
    const auto period =
        quota ? read_number(folder + "cpu.max", std::to_string(*quota)) : read_number(folder + "cpu.cfs_period_us");
    if (!quota) quota = read_number(folder + "cpu.cfs_quota_us");
    if (quota && period > 0) cores = std::min(cores, ceil_div(*quota, *period));
  }
  return static_cast<int>(std::max<int64_t>(cores, 1));
}

size_t available_memory(const std::string& root) {
  struct Files {
    const char *limit, *usage, *active_cache, *inactive_cache;
  };
  constexpr Files kVersions[] = {
      {"memory.max", "memory.current", "active_file", "inactive_file"},
      {"memory.limit_in_bytes", "memory.usage_in_bytes", "total_active_file", "total_inactive_file"}};

  const auto kibibytes = read_number(root + "/proc/meminfo", "MemAvailable:");
  int64_t bytes = kibibytes ? *kibibytes * 1024 : std::numeric_limits<int64_t>::max();
  for (const std::string& folder : control_groups(root, "memory")) {
    for (const Files& files : kVersions) {
      const auto limit = read_number(folder + files.limit);
      if (!limit) continue;
      // Cached files count as used, but give way.
      const int64_t cache = read_number(folder + "memory.stat", files.active_cache).value_or(0) +
                            read_number(folder + "memory.stat", files.inactive_cache).value_or(0);
      const int64_t used = std::max<int64_t>(read_number(folder + files.usage).value_or(0) - cache, 0);
      bytes = std::clamp<int64_t>(*limit - used, 0, bytes);
    }
  }
  if (const auto limit = address_space_limit()) {
    bytes =
        std::clamp<int64_t>(*limit - 1024 * read_number(root + "/proc/self/status", "VmSize:").value_or(0), 0, bytes);
  }
  return static_cast<size_t>(bytes);
}

std::string host_memory_name(const std::string& root) {
  std::string name;
  std::ifstream(root + "/proc/sys/kernel/random/boot_id") >> name;
  // Containers share a kernel, and each may see its own control group as the root.
  char host[HOST_NAME_MAX + 1] = "";
  gethostname(host, HOST_NAME_MAX);
  for (const std::string& folder : control_groups(root, "memory")) name += folder;
  return name + host + (address_space_limit() ? std::to_string(getpid()) : "");
}

}  // namespace weft::detail
