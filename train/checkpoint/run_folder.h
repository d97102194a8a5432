#pragma once

#include <optional>
#include <set>

#include "weft/mesh/device_mesh.h"
#include "weft/train/checkpoint/checkpoint.h"
#include "weft/train/io/claim.h"

namespace weft::detail {

/// A job's exclusive hold on a folder of checkpoints, and the changes that it makes there. Only rank 0 commits.
class RunFolder {
 public:
  /// Every rank calls this. Throws a SharedError if another job holds the folder, or if the ranks don't all see the
  /// same one.
  RunFolder(const DeviceMesh& mesh, std::string path);

  const std::string& path() const { return path_; }
  /// Where the ranks put a checkpoint's files. It is this job's own, so stragglers of an earlier job can't touch it.
  std::string staging(int64_t step) const;

  /// Turns the staging folder, whose files are on the disk, into a checkpoint, atomically and durably.
  void commit(const Manifest& manifest);
  /// Removes each checkpoint that enough newer ones have displaced, by the policy in its own manifest.
  void prune();
  /// Takes a checkpoint out of the count, and keeps its files under a name that ends in ".damaged".
  void set_aside(const std::string& checkpoint) const;
  /// Removes whatever was staged and never committed.
  void clear_staging() const;

 private:
  std::string path_;
  std::string job_;       ///< A name that no other job has.
  std::string blown_up_;  ///< This job's last save, if that had blown up. The next one replaces it.
  std::optional<Claim> claim_;
  std::set<int64_t> permanent_;  ///< Good checkpoints that are never pruned, whose manifests need no second reading.
};

}  // namespace weft::detail
