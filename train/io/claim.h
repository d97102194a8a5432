#pragma once

#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "weft/runtime/error.h"
#include "weft/train/io/file.h"

namespace weft::detail {

/// A job's exclusive hold on a file or folder that it is going to write. The hold ends with its process, however that
/// ends. Other programs, such as weft-tokenize, take the same hold as follows.
///
/// 1. Resolve the symbolic links in the path. The lock file of a folder is `weft.lock` inside it, and that of a file
///    NAME is `.NAME.weft.lock` beside it.
/// 2. Open the lock file, creating it if need be, and take an exclusive `flock` without waiting. If someone has it, the
///    output is in use. If the name no longer leads to the file that was opened, its holder has just left: start again.
/// 3. Some file systems have no `flock`, or one that reaches only one host. So a holder writes the line
///    "BOOT_ID PID TIME" into the lock file, and touches the file every second. A newcomer that finds such a line
///    watches the file for ten seconds, and the output is in use if it is touched. There is no need to watch if `flock`
///    worked and the line has the newcomer's own /proc/sys/kernel/random/boot_id.
///    Two newcomers may come at once. One that didn't create the file gives an empty one a moment to get its line, and
///    checks a moment after writing its own that it is still there.
/// 4. To release the hold, remove the lock file, and then close it.
class Claim {
 public:
  enum class Kind { file, folder };
  struct InUse : Error {
    using Error::Error;
  };
  static constexpr const char* kLockName = "weft.lock";

  /// Makes the folder, or the file's folder, if it is missing. Throws InUse if another job holds the path.
  Claim(const std::string& path, Kind kind);
  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;
  /// Also removes the folders that it made, if they are still empty.
  ~Claim();

  /// The line in the lock file, which no other job has.
  const std::string& holder() const { return holder_; }

 private:
  void lock(const std::string& path);

  std::string lock_path_;
  std::string holder_;
  std::vector<std::string> made_folders_;  ///< The innermost comes first.
  std::optional<OpenFile> lock_;
  std::jthread heartbeat_;
};

}  // namespace weft::detail
