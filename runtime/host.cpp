#include "weft/runtime/host.h"

#include <fmt/format.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/stat.h>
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

std::string boot_id(const std::string& root) {
  std::string id;
  std::ifstream(root + "/proc/sys/kernel/random/boot_id") >> id;
  return id;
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

std::vector<MemoryPool> memory_pools(const std::string& root) {
  struct Files {
    const char *limit, *usage, *active_cache, *inactive_cache;
  };
  constexpr Files kVersions[] = {
      {"memory.max", "memory.current", "active_file", "inactive_file"},
      {"memory.limit_in_bytes", "memory.usage_in_bytes", "total_active_file", "total_inactive_file"}};

  const auto kibibytes = read_number(root + "/proc/meminfo", "MemAvailable:");
  std::vector<MemoryPool> pools;
  const auto add = [&](std::string name, int64_t free) {
    pools.push_back({std::move(name), static_cast<size_t>(std::max<int64_t>(free, 0))});
  };
  add(host_memory_name(root), kibibytes ? *kibibytes * 1024 : std::numeric_limits<int64_t>::max());
  for (const std::string& folder : control_groups(root, "memory")) {
    for (const Files& files : kVersions) {
      const auto limit = read_number(folder + files.limit);
      if (!limit) continue;
      // Cached files count as used, but give way.
      const int64_t cache = read_number(folder + "memory.stat", files.active_cache).value_or(0) +
                            read_number(folder + "memory.stat", files.inactive_cache).value_or(0);
      const int64_t used = std::max<int64_t>(read_number(folder + files.usage).value_or(0) - cache, 0);
      // Each container may see its own group as the root, so a group is known by its inode and not by its path.
      struct stat group{};
      stat(folder.c_str(), &group);
      add(fmt::format("{} group {}", boot_id(root), group.st_ino), *limit - used);
    }
  }
  if (const auto limit = address_space_limit()) {
    add(fmt::format("{} process {}", pools[0].name, getpid()),
        *limit - 1024 * read_number(root + "/proc/self/status", "VmSize:").value_or(0));
  }
  return pools;
}

size_t available_memory(const std::string& root) {
  return std::ranges::min(memory_pools(root), {}, &MemoryPool::free).free;
}

std::string host_memory_name(const std::string& root) {
  // Containers share a kernel, but each may be shown a /proc/meminfo of its own.
  char host[HOST_NAME_MAX + 1] = "";
  gethostname(host, HOST_NAME_MAX);
  return boot_id(root) + host;
}

}  // namespace weft::detail
