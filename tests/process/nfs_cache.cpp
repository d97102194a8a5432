// A library for LD_PRELOAD that acts like an NFS client, for the files through which ranks find each other's work. Once
// `stat` has found such a file absent, it stays so until its folder is opened. Rank 1's receipts also come late.

#include <dlfcn.h>

#include <cerrno>
#include <chrono>
#include <filesystem>
#include <mutex>
#include <set>
#include <string_view>
#include <thread>

namespace {

std::mutex mutex;
std::set<std::filesystem::path> absent;

template <class... Arguments>
int call_next(const char* function, Arguments... arguments) {
  return reinterpret_cast<int (*)(Arguments...)>(dlsym(RTLD_NEXT, function))(arguments...);
}

}  // namespace

// These have other names in C++, so that they don't clash with the declarations in glibc's headers.
int cached_stat(const char* path, void* status) __asm__("stat");
int refreshing_open(const char* path, int flags, int mode) __asm__("open");
int late_rename(const char* from, const char* to) __asm__("rename");

int cached_stat(const char* path, void* status) {
  if (!std::string_view(path).ends_with(".receipt")) return call_next("stat", path, status);
  const std::lock_guard lock(mutex);
  if (!absent.contains(path) && call_next("stat", path, status) == 0) return 0;
  absent.insert(path);
  errno = ENOENT;
  return -1;
}

int refreshing_open(const char* path, int flags, int mode) {
  const std::lock_guard lock(mutex);
  std::erase_if(absent, [&](const std::filesystem::path& file) { return file.parent_path() == path; });
  return call_next("open", path, flags, mode);
}

int late_rename(const char* from, const char* to) {
  if (std::string_view(to).ends_with("/1.receipt")) std::this_thread::sleep_for(std::chrono::milliseconds(500));
  return call_next("rename", from, to);
}
