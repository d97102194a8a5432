#include "weft/train/io/claim.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <condition_variable>
#include <filesystem>
#include <fstream>
#include <mutex>

#include "weft/runtime/error.h"

namespace weft::detail {
namespace {

constexpr std::chrono::milliseconds kHeartbeat(1000), kSilenceOfTheDead(10'000), kWatchPeriod(100);
/// How long another newcomer may take from finding the lock file free to writing its line there.
constexpr std::chrono::milliseconds kTimeToWrite(300);

std::string first_line_of(const std::string& path) {
  std::string line;
  std::getline(std::ifstream(path), line);
  return line;
}

/// Nothing if the file is gone. Opening it anew makes NFS ask the server instead of its cache.
std::optional<std::filesystem::file_time_type> last_touched(const std::string& path) {
  const std::ifstream file(path);
  std::error_code gone;
  const auto time = std::filesystem::last_write_time(path, gone);
  return gone ? std::nullopt : std::optional(time);
}

/// It looks for a change, and not at the time itself, since the clocks of two hosts may differ.
bool has_heartbeat(const std::string& path) {
  const auto first = last_touched(path);
  for (auto waited = kWatchPeriod; waited <= kSilenceOfTheDead; waited += kWatchPeriod) {
    std::this_thread::sleep_for(kWatchPeriod);
    const auto latest = last_touched(path);
    if (!latest) return false;
    if (latest != first) return true;
  }
  return false;
}

/// It succeeds for only one of several hosts, on NFS and Lustre too.
bool create_exclusively(const std::string& path) {
  const int descriptor = open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor >= 0) close(descriptor);
  return descriptor >= 0;
}

bool leads_to(const std::string& path, const OpenFile& file) {
  struct stat named{}, opened{};
  return stat(path.c_str(), &named) == 0 && fstat(file.descriptor(), &opened) == 0 && named.st_ino == opened.st_ino;
}

}  // namespace

Claim::Claim(const std::string& path, Kind kind) {
  const std::filesystem::path target = resolved_path(path),
                              folder = kind == Kind::folder ? target : target.parent_path();
  lock_path_ =
      folder / (kind == Kind::folder ? kLockName : fmt::format(".{}.{}", target.filename().c_str(), kLockName));
  for (auto missing = folder; !is_folder(missing); missing = missing.parent_path()) made_folders_.push_back(missing);
  make_folder(folder);
  for (const std::string& made : made_folders_) sync_folder(made + "/..");
  lock(path);
  heartbeat_ = std::jthread([descriptor = lock_->descriptor()](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock held(mutex);
    std::condition_variable_any pause;
    while (!pause.wait_for(held, stop, kHeartbeat, [&] { return stop.stop_requested(); }))
      futimens(descriptor, nullptr);
  });
}

void Claim::lock(const std::string& path) {
  const auto require_free = [&](bool is_free) {
    if (!is_free)
      throw InUse(fmt::format("another job is using {}; wait for it to end, or choose another name.", path));
  };
  const std::string boot = first_line_of("/proc/sys/kernel/random/boot_id");
  bool may_have_rival = false;
  do {
    const bool is_new = create_exclusively(lock_path_);
    const bool locked = flock(lock_.emplace(lock_path_, O_RDWR | O_CREAT).descriptor(), LOCK_EX | LOCK_NB) == 0;
    require_free(locked || errno != EWOULDBLOCK);
    if (!is_new && first_line_of(lock_path_).empty()) std::this_thread::sleep_for(kTimeToWrite);
    const std::string last = first_line_of(lock_path_);
    const bool names_a_holder = last.find(' ') != std::string::npos;
    may_have_rival = !is_new && !(locked && last.starts_with(boot + " "));
    if (names_a_holder && may_have_rival) require_free(!has_heartbeat(lock_path_));
  } while (!leads_to(lock_path_, *lock_));

  holder_ = fmt::format("{} {} {}", boot, getpid(), std::chrono::system_clock::now().time_since_epoch().count());
  const std::string line = holder_ + "\n";
  // On a full disk the flock alone must do, and the owner of the output reports the lack of room.
  if (pwrite(lock_->descriptor(), line.data(), line.size(), 0) != std::ssize(line)) return;
  // Where flock doesn't keep two newcomers apart, the last to write wins.
  if (fsync(lock_->descriptor()) != 0) return;
  if (may_have_rival) std::this_thread::sleep_for(kTimeToWrite);
  require_free(first_line_of(lock_path_) == holder_);
}

Claim::~Claim() {
  heartbeat_ = {};
  if (leads_to(lock_path_, *lock_)) unlink(lock_path_.c_str());
  lock_.reset();
  for (const std::string& folder : made_folders_) rmdir(folder.c_str());
}

}  // namespace weft::detail
